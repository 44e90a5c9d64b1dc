"""How a checkpoint turns observations into inputs and outputs into actions, whatever its layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vlatune.errors import InputError, unknown_name_error
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.network import GrootShape
from vlatune.models.transforms.normalization import Normalizer
from vlatune.models.transforms.text import PiPrompt
from vlatune.spec import Array, ModalityGroups


@dataclass(frozen=True, kw_only=True)
class ProcessorConfig:
    family: str
    layout: str
    knobs: Mapping[str, tuple[int, str]]  # H, s and N, each with where it came from
    cameras: tuple[str, ...]  # the observation's names, in the model's order
    view: Callable[[Array, torch.device], Tensor]
    state: Normalizer
    actions: Normalizer
    action_steps: Sequence[nn.Module]
    gripper: tuple[int, ...]
    tokenizer: CheckpointFolder
    groups: ModalityGroups | None = None


@dataclass(frozen=True, kw_only=True)
class PiProcessorConfig(ProcessorConfig):
    prompt: PiPrompt
    image_size: int
    periods: tuple[float, float] = (4e-3, 4.0)  # of the time embedding


@dataclass(frozen=True, kw_only=True)
class GrootProcessorConfig(ProcessorConfig):
    shape: GrootShape
    formalise: bool  # the prompt, to lower case with no punctuation
    frames: int  # of each camera; the present one stands in for the past ones, as in lerobot


def name_cameras(slots: Sequence[str], stated: Mapping[str, str] | None) -> tuple[str, ...]:
    """The observation's name for each slot in use. A slot that a card leaves out stays empty."""
    for slot in stated or ():
        if slot not in slots:
            raise unknown_name_error("camera in the card:", slot, slots)
    names = tuple(slots if stated is None else (stated[slot] for slot in slots if slot in stated))
    if not names:
        raise InputError("It has no camera, and the model needs at least one.")
    return names
