"""Fills a lerobot policy from a checkpoint, with every tensor accounted for.

lerobot's own loaders log a missing or unexpected tensor, or even a file that cannot be read, and
then go on with random weights.
"""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vlatune.errors import InputError
from vlatune.models.checkpoints.weights import open_tensors

# What torch.compile and DistributedDataParallel add to names, and the level of SigLIP's names that
# transformers has dropped.
OBSOLETE_NAME_PARTS = re.compile(r"_orig_mod\.|^module\.|(?<=vision_tower\.)vision_model\.")
# pi0 and pi0.5 may store their token embedding only as the output layer that it was tied to.
PI_OUTPUT_LAYER = "model.paligemma_with_expert.paligemma.lm_head.weight"
PI_EMBEDDING = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
RANDOM_FILLS = ("uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_")


class SkipRandomWeights(TorchFunctionMode):
    """A context in which this thread leaves new parameters unfilled.

    Drawing billions of numbers that the checkpoint will replace takes minutes on a CPU. It also
    commits all the memory before anyone has checked that the checkpoint fits the config.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in RANDOM_FILLS:
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, nn.Parameter):
                return target
        return func(*args, **kwargs)


@torch.no_grad()
def fill_policy(policy: nn.Module, files: Sequence[Path]) -> None:
    """Copy the files' tensors into `policy`. A missing, extra or misshapen one is an InputError."""
    targets = policy.state_dict()
    filled: set[str] = set()
    for path in files:
        for key in open_tensors(path).keys():  # noqa: SIM118  not a dict
            name = _name_in_policy(key, targets)
            if name not in targets:
                raise InputError(
                    f"The checkpoint has the tensor {key}, for which lerobot's "
                    f"{type(policy).__name__} has no place. Check that config.json belongs to "
                    "these weights."
                )
            # Map the file again for each tensor, so that its pages are released along with it.
            _copy(key, open_tensors(path).get_tensor(key), targets[name])
            filled.add(name)
    if PI_OUTPUT_LAYER in filled and PI_EMBEDDING in targets.keys() - filled:
        _copy(PI_OUTPUT_LAYER, targets[PI_OUTPUT_LAYER], targets[PI_EMBEDDING])
        filled.add(PI_EMBEDDING)

    # Tied weights share their memory, and are stored under only one of their names.
    filled_memory = {_memory_of(targets[name]) for name in filled}
    for name, target in targets.items():
        if target.numel() and _memory_of(target) not in filled_memory:
            raise InputError(f"The checkpoint lacks the tensor {name}, so it is incomplete.")


def _name_in_policy(key: str, names: Container[str]) -> str:
    """Return the policy's name for a stored tensor."""
    if key in names:
        return key
    name = OBSOLETE_NAME_PARTS.sub("", key)
    return name if name in names else f"model.{name}"  # weights from openpi lack this prefix


def _copy(key: str, stored: Tensor, target: Tensor) -> None:
    if stored.shape != target.shape:
        raise InputError(
            f"The tensor {key} has the shape {list(stored.shape)}, but config.json calls for "
            f"{list(target.shape)}."
        )
    target.copy_(stored)


def _memory_of(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()
