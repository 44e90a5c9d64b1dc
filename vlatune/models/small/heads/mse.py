"""Plain regression. Where the demonstrations fork, it gives their average."""

from torch import Tensor
from torch.nn import functional as F

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.small.heads.base import ActionHead, Context
from vlatune.models.small.network import MlpShape


class Policy(ActionHead):
    FIXED = dict.fromkeys(
        ("N", "solver", "noise", "K", "rtc"), "MSE gives one chunk in one pass, from no noise"
    )

    def __init__(self, shape: MlpShape) -> None:
        self.assemble(shape, inputs=1, times=0, outputs=shape.chunk_size)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        return F.mse_loss(self._regress(context).view_as(chunk), chunk)

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        return self._regress(context).view_as(noise)

    def _regress(self, context: Context) -> Tensor:
        return self.head(context.encoded, context.state.new_zeros(len(context.state), 1))
