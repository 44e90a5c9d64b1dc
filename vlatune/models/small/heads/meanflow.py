"""MeanFlow (Geng et al., 2025): the average velocity over a span of time, so one step can do."""

from typing import ClassVar

import torch
from torch import Tensor

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.small.heads.base import RTC_NEEDS_FLOW, ActionHead, Context
from vlatune.models.small.network import MlpShape

SLOW_CLOCK = 0.25  # the target holds d/dt of the network, which fast waves in t would make noisy


class Policy(ActionHead):
    FIXED: ClassVar = {
        "solver": "each of its N steps jumps by a learnt average",
        "rtc": RTC_NEEDS_FLOW,
    }

    def __init__(self, shape: MlpShape) -> None:
        self.assemble(shape, inputs=shape.chunk_size, times=2, outputs=shape.chunk_size)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """u = v − span × du/dt, along the flow, with the span's other end held still."""
        noise, half = torch.randn_like(chunk), len(chunk) // 2
        t = torch.rand(len(chunk))
        t[:half] = t[:half].sqrt()  # the later of two uniform times
        span = t * torch.rand_like(t) * (torch.arange(len(t)) < half)  # the rest is flow matching
        x, target = chunk.lerp(noise, t[:, None, None]), noise - chunk
        with torch.no_grad():
            own = context.encoded[:half].detach()
            # The learnt velocity has the same mean as the sample's, and far less noise.
            along = self._average(own, x[:half], t[:half], 0 * t[:half])
            point, ones = (x[:half], t[:half], span[:half]), torch.ones(half)
            rate = torch.func.jvp(lambda *at: self._average(own, *at), point, (along, ones, ones))[
                1
            ]
            target[:half] -= span[:half, None, None] * rate
        return (self._average(context.encoded, x, t, span) - target).square().mean()

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        x, span = noise, noise.new_full(noise.shape[:1], 1 / solver_config.N)
        for remaining in range(solver_config.N, 0, -1):
            x = x - self._average(context.encoded, x, span * remaining, span) / solver_config.N
        return x

    def _average(self, encoded: Tensor, x: Tensor, t: Tensor, span: Tensor) -> Tensor:
        """The mean of dx/dt from t back to t − span."""
        return self.head(encoded, x.flatten(1), t * SLOW_CLOCK, span * SLOW_CLOCK).view_as(x)
