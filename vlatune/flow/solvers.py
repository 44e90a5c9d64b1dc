"""Fixed-step solvers for dx/dt = v(x, t), from noise at t = 1 to actions at t = 0."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

from vlatune.errors import InputError, match_choice

if TYPE_CHECKING:  # workers name solvers without loading torch
    from torch import Tensor

    Velocity = Callable[[Tensor, float], Tensor]

MAX_N = 1000


def _euler(v: Velocity, x: Tensor, t: float, t_next: float) -> Tensor:
    return x.add(v(x, t), alpha=t_next - t)


def _midpoint(v: Velocity, x: Tensor, t: float, t_next: float) -> Tensor:
    t_half = (t + t_next) / 2
    return x.add(v(_euler(v, x, t, t_half), t_half), alpha=t_next - t)


def _heun(v: Velocity, x: Tensor, t: float, t_next: float) -> Tensor:
    guess = _euler(v, x, t, t_next)
    return (x + guess.add(v(guess, t_next), alpha=t_next - t)) / 2


class Solver(NamedTuple):
    step: Callable[[Velocity, Tensor, float, float], Tensor]
    evaluations: int  # of the network, a step


SOLVERS = {"euler": Solver(_euler, 1), "midpoint": Solver(_midpoint, 2), "heun": Solver(_heun, 2)}


class SolverConfig(NamedTuple):
    """How a chunk is integrated."""

    N: int
    solver: str

    @classmethod
    def parse(cls, N: int, solver: str) -> SolverConfig:
        if isinstance(N, bool) or not isinstance(N, Integral) or not 1 <= N <= MAX_N:
            raise InputError(f"N must be a whole number from 1 to {MAX_N}, not {N!r}.")
        return cls(int(N), match_choice("solver", str(solver), SOLVERS))

    @property
    def nfe(self) -> int:
        """Network evaluations a chunk."""
        return self.N * SOLVERS[self.solver].evaluations


def integrate(velocity: Velocity, x: Tensor, solver_config: SolverConfig) -> Tensor:
    step, N = SOLVERS[solver_config.solver].step, solver_config.N
    for remaining in range(N, 0, -1):
        x = step(velocity, x, remaining / N, (remaining - 1) / N)
    return x
