"""Fixed-step solvers for dx/dt = v(x, t), from noise at t = 1 to actions at t = 0.

N is the number of solver steps.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

from vlatune.errors import InputError, match_choice

if TYPE_CHECKING:  # simulator workers use SolverConfig without loading torch
    from torch import Tensor

    Velocity = Callable[[Tensor, float], Tensor]  # maps (x, t) to dx/dt

MAX_N = 1000


def _euler(v: Velocity, x: Tensor, t: float, t_next: float) -> Tensor:
    """Step with the velocity at the start."""
    return x.add(v(x, t), alpha=t_next - t)


def _midpoint(v: Velocity, x: Tensor, t: float, t_next: float) -> Tensor:
    """Step with the velocity at the midpoint, which half an Euler step estimates."""
    t_half = (t + t_next) / 2
    x_half = _euler(v, x, t, t_half)
    return x.add(v(x_half, t_half), alpha=t_next - t)


def _heun(v: Velocity, x: Tensor, t: float, t_next: float) -> Tensor:
    """Step with the mean of the velocities at the start and at the end of an Euler step."""
    x_euler = _euler(v, x, t, t_next)
    return (x + x_euler.add(v(x_euler, t_next), alpha=t_next - t)) / 2


class Solver(NamedTuple):
    """An integration rule and its cost."""

    step: Callable[[Velocity, Tensor, float, float], Tensor]  # maps (v, x, t, t_next) to the next x
    evaluations: int  # network evaluations per step


SOLVERS = {"euler": Solver(_euler, 1), "midpoint": Solver(_midpoint, 2), "heun": Solver(_heun, 2)}


class SolverConfig(NamedTuple):
    """How a chunk is integrated: N steps of the named solver."""

    N: int
    solver: str

    @classmethod
    def parse(cls, N: int, solver: str) -> SolverConfig:
        """Validate a user's N and solver name, and return them in canonical form."""
        if isinstance(N, bool) or not isinstance(N, Integral) or not 1 <= N <= MAX_N:
            raise InputError(f"N must be a whole number from 1 to {MAX_N}, not {N!r}.")
        return cls(int(N), match_choice("solver", str(solver), SOLVERS))

    @property
    def nfe(self) -> int:
        """The number of network evaluations (NFE) per chunk."""
        return self.N * SOLVERS[self.solver].evaluations


def integrate(velocity: Velocity, x: Tensor, solver_config: SolverConfig) -> Tensor:
    """Integrate from the noise `x` at t = 1 to t = 0 in N equal steps, and return the result."""
    step = SOLVERS[solver_config.solver].step
    N = solver_config.N
    for remaining in range(N, 0, -1):
        x = step(velocity, x, remaining / N, (remaining - 1) / N)
    return x
