"""Flow matching: the velocity of the straight line from a chunk (t = 0) to noise (t = 1)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig, integrate
from vlatune.models.small.heads.base import ActionHead, Context
from vlatune.models.small.network import MlpShape


class Policy(ActionHead):
    N = 10

    def __init__(self, shape: MlpShape) -> None:
        self.assemble(shape, inputs=shape.chunk_size, times=1, outputs=shape.chunk_size)

    def velocity(self, context: Context, x: Tensor, t: Tensor) -> Tensor:
        return self.head(context.encoded, x.flatten(1), t).view_as(x)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        noise, t = torch.randn_like(chunk), torch.rand(len(chunk))
        x = chunk.lerp(noise, t[:, None, None])
        return F.mse_loss(self.velocity(context, x, t), noise - chunk)

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        def velocity(x: Tensor, t: float) -> Tensor:
            return guidance(self.velocity(context, x, x.new_full(x.shape[:1], t)), x, t)

        return integrate(velocity, noise, solver_config)
