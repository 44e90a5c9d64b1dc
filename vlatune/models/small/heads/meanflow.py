"""The MeanFlow head (Geng et al., 2025).

Shapes: B observations, H actions per chunk, A action dimensions. N is the number of solver steps.
"""

import functools
from typing import ClassVar

import torch
from torch import Tensor

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.small.heads.base import RTC_NEEDS_FLOW, ActionHead, Context
from vlatune.models.small.network import MlpShape

# Times are scaled down by this factor before they are embedded. The training target contains the
# network's own time derivative, which a high-frequency embedding would make noisy.
TIME_SCALE = 0.25


class MeanFlowHead(ActionHead):
    """Learns a flow's average velocity over a span of time, so that one step can be enough.

    As in flow matching, t = 1 is noise and t = 0 is the chunk.
    """

    UNSUPPORTED_KNOBS: ClassVar = {
        "solver": "each of MeanFlow's N steps moves by a learnt average velocity",
        "rtc": RTC_NEEDS_FLOW,
    }

    def __init__(self, shape: MlpShape) -> None:
        super().__init__(
            shape, input_size=shape.chunk_size, time_count=2, output_size=shape.chunk_size
        )

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """Regress the average velocity u on v − span × du/dt, where v is the instantaneous one.

        The first half of the batch gets a random span. The second half gets a span of zero, which
        is plain flow matching.
        """
        batch_size = len(chunk)
        half = batch_size // 2
        noise = torch.randn_like(chunk)
        t = torch.rand(batch_size)
        t[:half] = t[:half].sqrt()  # distributed as the later of two uniform times
        has_span = torch.arange(batch_size) < half
        span = t * torch.rand_like(t) * has_span
        x = chunk.lerp(noise, t[:, None, None])
        target = noise - chunk
        with torch.no_grad():
            encoded = context.encoded[:half].detach()
            du_dt = self._time_derivative(encoded, x[:half], t[:half], span[:half])
            target[:half] -= span[:half, None, None] * du_dt
        predicted = self._average_velocity(context.encoded, x, t, span)
        return (predicted - target).square().mean()

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        """Move from `noise` to a chunk in N equal steps, each at that step's average velocity."""
        N = solver_config.N
        span = noise.new_full(noise.shape[:1], 1 / N)
        x = noise
        for steps_left in range(N, 0, -1):
            t = span * steps_left
            x = x - self._average_velocity(context.encoded, x, t, span) / N
        return x

    def _average_velocity(self, encoded: Tensor, x: Tensor, t: Tensor, span: Tensor) -> Tensor:
        """Predict u [B, H, A], the mean of dx/dt from time `t` [B] back to `t − span`."""
        return self.predict_chunk(encoded, x, t * TIME_SCALE, span * TIME_SCALE)

    def _time_derivative(self, encoded: Tensor, x: Tensor, t: Tensor, span: Tensor) -> Tensor:
        """Return du/dt [B, H, A] along the flow, with the span's other end held fixed."""
        # x moves at the learned instantaneous velocity. That has the same mean as the sample's own
        # velocity, and far less variance.
        dx_dt = self._average_velocity(encoded, x, t, span=0 * t)
        # Holding t − span fixed means that the span grows as fast as t does.
        ones = torch.ones(len(t))
        average_velocity = functools.partial(self._average_velocity, encoded)
        _, du_dt, *_ = torch.func.jvp(average_velocity, (x, t, span), (dx_dt, ones, ones))
        return du_dt
