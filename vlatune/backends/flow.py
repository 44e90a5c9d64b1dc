"""The one integration behind every flow-matching policy."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from vlatune.backends.sampler import Sampler, checked
from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig, integrate


class FlowBackend(Sampler):
    """A policy given by `encode`, `velocity` and, if its units differ, `decode`."""

    @abstractmethod
    def velocity(self, context: Any, x: Tensor, t: Tensor) -> Tensor:
        """dx/dt at x [B, *noise_shape] and t [B], which runs from 1 (noise) to 0 (actions)."""

    def velocity_at(self, context: Any, x: Tensor, t: float) -> Tensor:
        """`velocity` at one time for all rows. A network that caches by time overrides this."""
        return self.velocity(context, x, x.new_full(x.shape[:1], t))

    def solve(
        self, context: Any, x: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        def velocity(x: Tensor, t: float) -> Tensor:
            return guidance(checked("velocity", self.velocity_at(context, x, t), x.shape), x, t)

        return integrate(velocity, x, solver_config)
