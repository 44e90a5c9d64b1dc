"""The plain regression head, trained on the mean squared error (MSE).

Shapes: B observations, H actions per chunk, A action dimensions.
"""

from torch import Tensor
from torch.nn import functional as F

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.small.heads.base import ActionHead, Context
from vlatune.models.small.network import MlpShape


class MseHead(ActionHead):
    """Predicts a chunk directly. Where the demonstrations disagree, it gives their average."""

    UNSUPPORTED_KNOBS = dict.fromkeys(
        ("N", "solver", "noise", "K", "rtc"), "MSE gives one chunk in one pass, and uses no noise"
    )

    def __init__(self, shape: MlpShape) -> None:
        super().__init__(shape, input_size=1, time_count=0, output_size=shape.chunk_size)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """Return the mean squared error of the predicted chunk."""
        return F.mse_loss(self._predict_flat_chunk(context).view_as(chunk), chunk)

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        """Return the predicted chunk. Only the shape of `noise` is used."""
        return self._predict_flat_chunk(context).view_as(noise)

    def _predict_flat_chunk(self, context: Context) -> Tensor:
        """Predict [B, H × A]. The shared MLP needs an input, so it is given a constant zero."""
        zeros = context.state.new_zeros(len(context.state), 1)
        return self.predict(context.encoded, zeros)
