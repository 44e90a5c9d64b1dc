"""What decides the next action. It has no clock, thread or I/O: its caller supplies the time."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vlatune.flow.noise import Noise
from vlatune.flow.solvers import Depth
from vlatune.spec import Array


@dataclass(frozen=True)
class Setting:
    """How a policy is run: one cell of a grid."""

    s: int
    N: int
    solver: str = "euler"
    noise: str = "fresh"

    def __str__(self) -> str:
        """s and N, and each other knob that is not at its default."""
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        return " ".join(f"{knob}={getattr(self, knob)}" for knob in changed)

    @cached_property
    def depth(self) -> Depth:
        return Depth(self.N, self.solver)

    @property
    def nfe_per_step(self) -> float:
        return self.depth.nfe / self.s

    @property
    def noise_mode(self) -> Noise:
        return Noise.parse(self.noise)


class Replan(NamedTuple):
    """A chunk to sample from the present observation."""

    depth: Depth
    noise: Array


class Scheduler:
    """One episode's control: sample a chunk, execute its first s actions blind, and repeat."""

    def __init__(self, setting: Setting, noise: Iterator[Array]) -> None:
        self._setting = setting
        self._noise = noise
        self._queued: Array = np.empty(0, np.float32)
        self.replans = 0

    def replan(self) -> Replan:
        """What to ask of the policy, once the queued actions have run out."""
        self.replans += 1
        return Replan(self._setting.depth, next(self._noise))

    def receive(self, chunk: Array) -> None:
        """Queue the policy's answer [H, A] to the last replan."""
        self._queued = chunk[: self._setting.s]

    def take(self, most: int) -> Array:
        """Up to `most` actions [n, A] to execute now; none means that a replan is due."""
        actions, self._queued = self._queued[:most], self._queued[most:]
        return actions
