"""The flow matching head.

Shapes: B observations, H actions per chunk, A action dimensions. N is the number of solver steps.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig, integrate
from vlatune.models.small.heads.base import ActionHead, Context
from vlatune.models.small.network import MlpShape


class FlowHead(ActionHead):
    """Learns the velocity along the straight line from a chunk (t = 0) to noise (t = 1)."""

    N = 10

    def __init__(self, shape: MlpShape) -> None:
        super().__init__(
            shape, input_size=shape.chunk_size, time_count=1, output_size=shape.chunk_size
        )

    # Stored ONNX exports depend on the names and the order of these arguments.
    def velocity(self, context: Context, x: Tensor, t: Tensor) -> Tensor:
        """Predict dx/dt [B, H, A] for the noisy chunks `x` [B, H, A] at the times `t` [B]."""
        return self.predict_chunk(context.encoded, x, t)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """Return the mean squared error of the velocity, at a random point on each line."""
        noise = torch.randn_like(chunk)
        t = torch.rand(len(chunk))
        x = chunk.lerp(noise, t[:, None, None])
        return F.mse_loss(self.velocity(context, x, t), noise - chunk)

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        """Integrate the velocity, as adjusted by `guidance`, from `noise` at t = 1 to t = 0."""

        def guided_velocity(x: Tensor, t: float) -> Tensor:
            times = x.new_full(x.shape[:1], t)
            return guidance(self.velocity(context, x, times), x, t)

        return integrate(guided_velocity, noise, solver_config)
