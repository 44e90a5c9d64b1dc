"""Nested arguments as flat lists of tensors. torch has no public name for this yet."""

from typing import Any

from torch import Tensor
from torch.utils import _pytree

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def named_leaves(tree: Any) -> dict[str, Tensor]:
    """By their paths, such as `context.keys`."""
    pairs, _ = _pytree.tree_flatten_with_path(tree)
    return {".".join(str(key).strip(".[]'") for key in path): leaf for path, leaf in pairs}
