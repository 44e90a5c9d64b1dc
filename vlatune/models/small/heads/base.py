"""What a family supplies: its loss and its sampler, on the network that they all share."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from torch import Tensor

from vlatune.flow.guidance import Steer
from vlatune.flow.solvers import Depth
from vlatune.models.small.network import MlpShape, SmallNetwork

ONLY_FLOW = "its guidance needs a velocity from noise to actions"


class Context(NamedTuple):
    """An encoded observation."""

    state: Tensor  # [B, D]
    encoded: Tensor  # [B, width]
    past: Tensor  # [B, PAST_ACTIONS, A] in the frame's coordinates; NaN before the episode


class Family(SmallNetwork, ABC):
    """Chunks are [B, H, A], in the network's normalised units."""

    N: ClassVar[int] = 1  # the default
    FIXED: ClassVar[Mapping[str, str]] = {}  # as in a PolicySpec
    PAST_ACTIONS: ClassVar[int] = 0

    @abstractmethod
    def __init__(self, shape: MlpShape) -> None: ...

    @abstractmethod
    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """`progress` runs from 0 to 1 over the training."""

    @abstractmethod
    def sample(self, context: Context, noise: Tensor, depth: Depth, steer: Steer) -> Tensor: ...

    def stream(self, context: Context, noise: Tensor, depth: Depth) -> Iterator[Tensor] | None:
        """Each action [B, A] as soon as it is known, if that is before the others are."""
        return None

    def evaluations(self, depth: Depth) -> int:
        return depth.nfe

    def examples_a_batch(self, usual: int) -> int:
        return usual


def build(family: str, shape: MlpShape) -> Family:
    return importlib.import_module(f"vlatune.models.small.heads.{family}").Policy(shape)
