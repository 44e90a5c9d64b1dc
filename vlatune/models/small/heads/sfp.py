"""The Streaming Flow Policy (SFP) head (Jiang et al., 2025).

The flow runs in action space, and its time is the trajectory's own, counted in actions. It starts
near the last executed action and passes through each action of the chunk in turn, so an action is
ready as soon as the flow reaches it. N is the number of integration steps per action.

Terms used here and in sfpj.py:
- A *node* is an action on the flow's path. A chunk has H + 1: the last executed action, then its
  own H.
- A *segment* is the line between two consecutive nodes. Segment `index` ends at action `index`.
- *Path units* are actions normalized with one mean and scale for the whole chunk. The network's
  usual normalization differs for each position in the chunk, which would distort the path.
- A *stride* is the typical (root mean square) change from one action to the next.

Shapes: B observations, H actions per chunk, A action dimensions.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.small.heads.base import RTC_NEEDS_FLOW, ActionHead, Context
from vlatune.models.small.network import MlpShape

START_NOISE = 0.7  # the standard deviation of the flow's starting point, in strides
STABILIZING_GAIN = 0.4  # the paper's k: the rate, per action, of convergence to a demonstration
MIN_RELATIVE_SCALE = 0.05  # the floor on an action's scale, as a fraction of the chunk's mean scale

# Takes each node [B, A] as the flow reaches it, and returns the conditioning vector [B, width] for
# the segment that starts there.
Conditioner = Callable[[Tensor], Tensor]


class SfpHead(ActionHead):
    """Learns a velocity along the action trajectory itself, and streams actions one at a time."""

    UNSUPPORTED_KNOBS: ClassVar = {
        "solver": "a streaming flow always takes N Euler steps per action",
        "rtc": RTC_NEEDS_FLOW,
    }
    PAST_ACTIONS = 1
    stride: Tensor  # [A], in path units

    def __init__(self, shape: MlpShape) -> None:
        # The MLP's input is a point in action space, and how far along its segment the flow is.
        super().__init__(
            shape, input_size=shape.action_dim + 1, time_count=1, output_size=shape.action_dim
        )
        self.horizon = shape.horizon
        self.register_buffer("stride", torch.ones(shape.action_dim))

    def fit_normalization(self, state: Tensor, chunk: Tensor) -> None:
        """Set the normalization statistics and the stride from training examples."""
        super().fit_normalization(state, chunk)
        # The flow adds noise even to an action that never varied in the data. Without a floor,
        # dividing by that action's tiny scale would blow the noise up.
        scale = self.action_units.scale
        self.action_units.scale = scale.maximum(MIN_RELATIVE_SCALE * scale.mean(dim=0))
        if self.horizon > 1:
            _, path_scale = self._path_statistics()
            changes = self.frame.to_local(state, chunk).diff(dim=1) / path_scale
            self.stride = changes.square().mean(dim=(0, 1)).sqrt().clamp(min=0.01)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        """Return the velocity's error near one random segment of each chunk."""
        index = torch.randint(self.horizon, (len(chunk),))
        rows = torch.arange(len(chunk))
        nodes = self.nodes(context, chunk)
        point, fraction, target = self.sample_near_segment(
            nodes[rows, index], nodes[rows, index + 1], index
        )
        return self.velocity_error(self.velocity(context.encoded, point, fraction, index), target)

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        """Collect all the actions that `stream` yields into a chunk."""
        return torch.stack(list(self.stream(context, noise, solver_config)), dim=1)

    def stream(
        self, context: Context, noise: Tensor, solver_config: SolverConfig
    ) -> Iterator[Tensor]:
        """Integrate the flow, and yield each normalized action [B, A] when the flow reaches it.

        Only `noise[:, 0]` is used, to perturb the starting point.
        """
        N = solver_config.N
        path_mean, path_scale = self._path_statistics()
        condition_on = self.make_conditioner(context)
        last_action = self.past_actions(context)[:, -1]
        point = last_action + START_NOISE * self.stride * noise[:, 0]
        for index in range(noise.shape[1]):
            encoded = condition_on(point)
            indices = torch.full_like(point[:, 0], index)
            for step in range(N):
                fraction = torch.full_like(indices, step / N)
                point = point + self.velocity(encoded, point, fraction, indices) / N
            action = point * path_scale + path_mean
            yield (action - self.action_units.mean[index]) / self.action_units.scale[index]

    def evaluations(self, solver_config: SolverConfig) -> int:
        """Return N × H, since every action of the chunk takes N network evaluations."""
        return solver_config.N * self.horizon

    def make_conditioner(self, context: Context) -> Conditioner:
        """Return the `Conditioner` for one chunk. Plain SFP conditions on the observation alone."""
        return lambda node: context.encoded

    def velocity(self, encoded: Tensor, point: Tensor, fraction: Tensor, index: Tensor) -> Tensor:
        """Predict the velocity [..., A] at `point` [..., A], in path units per action.

        The flow is `fraction` [...] of the way along segment `index` [...].
        """
        inputs = torch.cat([point, fraction[..., None]], dim=-1)
        return self.stride * self.predict(encoded, inputs, index / self.horizon)

    def velocity_error(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Return the mean squared error between two velocities, measured in strides."""
        return F.mse_loss(predicted / self.stride, target / self.stride)

    def sample_near_segment(
        self, start: Tensor, end: Tensor, index: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draw a training point near segment `index` [...], from `start` to `end` [..., A].

        Returns the point [..., A], its fraction [...] of the way along the segment, and its target
        velocity [..., A], which follows the segment and also pulls the point toward it.
        """
        fraction = torch.rand(index.shape)
        # Half of the points are moved to the segment's start, the only place that N = 1 evaluates.
        fraction = fraction * (torch.rand(index.shape) < 0.5)
        offset = self.sample_offset(index + fraction)
        point = start.lerp(end, fraction[..., None]) + offset
        target = end - start - STABILIZING_GAIN * offset
        return point, fraction, target

    def sample_offset(self, time: Tensor) -> Tensor:
        """Draw a Gaussian offset [..., A] from a demonstration, which shrinks with `time` [...]."""
        deviation = START_NOISE * self.stride * (-STABILIZING_GAIN * time).exp()[..., None]
        return torch.randn_like(deviation) * deviation

    def past_actions(self, context: Context) -> Tensor:
        """Return the latest actions [B, PAST_ACTIONS, A] in path units.

        Actions from before the episode began are replaced by the mean first action of a chunk.
        """
        is_known = ~context.past.isnan()
        return self._to_path_units(context.past.where(is_known, self.action_units.mean[0]))

    def nodes(self, context: Context, chunk: Tensor) -> Tensor:
        """Return the last executed action and then `chunk`, as [B, 1 + H, A] in path units."""
        future = self._to_path_units(self.action_units.unnormalize(chunk))
        return torch.cat([self.past_actions(context)[:, -1:], future], dim=1)

    def _to_path_units(self, actions: Tensor) -> Tensor:
        """Convert `actions` [..., A] from the local coordinate frame to path units."""
        path_mean, path_scale = self._path_statistics()
        return (actions - path_mean) / path_scale

    def _path_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the mean [A] and the scale [A] that define path units."""
        return self.action_units.mean.mean(dim=0), self.action_units.scale.mean(dim=0)
