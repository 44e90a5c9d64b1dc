"""What a family supplies: its loss and its sampler, on the network that they all share."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from torch import Tensor

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.small.network import MlpShape, SmallNetwork

RTC_NEEDS_FLOW = "its guidance needs a velocity from noise to actions"


class Context(NamedTuple):
    """An encoded observation."""

    state: Tensor  # [B, D]
    encoded: Tensor  # [B, width]
    past: Tensor  # [B, PAST_ACTIONS, A] in the frame's coordinates; NaN before the episode


class ActionHead(SmallNetwork, ABC):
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
    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor: ...

    def stream(
        self, context: Context, noise: Tensor, solver_config: SolverConfig
    ) -> Iterator[Tensor] | None:
        """Each action [B, A] as soon as it is known, if that is before the others are."""
        return None

    def evaluations(self, solver_config: SolverConfig) -> int:
        return solver_config.nfe

    def examples_a_batch(self, usual: int) -> int:
        return usual


def build_head(family: str, shape: MlpShape) -> ActionHead:
    return importlib.import_module(f"vlatune.models.small.heads.{family}").Policy(shape)
