"""Converts between nested containers of tensors ("pytrees") and flat lists of tensors.

torch has no public API for this yet, so this module is the only user of its private one.
"""

from typing import Any

from torch import Tensor
from torch.utils import _pytree

flatten = _pytree.tree_flatten  # tree → (leaves, structure)
unflatten = _pytree.tree_unflatten  # (leaves, structure) → tree


def named_leaves(tree: Any) -> dict[str, Tensor]:
    """Return the tensors in `tree`, keyed by their dotted paths, such as `context.keys`."""
    paths_and_leaves, _ = _pytree.tree_flatten_with_path(tree)
    leaves = {}
    for path, leaf in paths_and_leaves:
        # torch prints the steps of a path as .field, ['key'] or [0].
        name = ".".join(str(step).strip(".[]'") for step in path)
        leaves[name] = leaf
    return leaves
