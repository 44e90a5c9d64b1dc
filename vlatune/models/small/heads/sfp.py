"""Streaming Flow Policy (Jiang et al., 2025): the flow's time is the trajectory's own.

It starts near the last action, and follows a velocity in action space. Each action is ready as
soon as the flow reaches it. N is the integration steps an action; times count actions.
"""

from collections.abc import Generator, Iterator
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.small.heads.base import RTC_NEEDS_FLOW, ActionHead, Context
from vlatune.models.small.network import MlpShape

START_NOISE = 0.7  # in strides: the usual change from one action to the next
PULL = 0.4  # k, toward the demonstration, for each action's time
LEAST_SCALE = 0.05  # of the whole path's


class Policy(ActionHead):
    FIXED: ClassVar = {
        "solver": "it streams by Euler steps, N for each action",
        "rtc": RTC_NEEDS_FLOW,
    }
    PAST_ACTIONS = 1
    stride: Tensor  # [A], in the units of `nodes`

    def __init__(self, shape: MlpShape) -> None:
        self.assemble(shape, inputs=shape.action_dim + 1, times=1, outputs=shape.action_dim)
        self.register_buffer("stride", torch.ones(shape.action_dim))

    def fit_units(self, state: Tensor, chunk: Tensor) -> None:
        super().fit_units(state, chunk)
        scale = self.action_units.scale  # a flow scatters even an action that never varied
        self.action_units.scale = scale.maximum(LEAST_SCALE * scale.mean(dim=0))
        if chunk.shape[1] > 1:
            changes = self.frame.to_local(state, chunk).diff(dim=1) / self._units()[1]
            self.stride = changes.square().mean(dim=(0, 1)).sqrt().clamp(min=0.01)

    def loss(self, context: Context, chunk: Tensor, progress: float) -> Tensor:
        index, rows = torch.randint(chunk.shape[1], chunk.shape[:1]), torch.arange(len(chunk))
        nodes = self.nodes(context, chunk)
        point, share, target = self.tube(nodes[rows, index], nodes[rows, index + 1], index)
        return F.mse_loss(
            self.velocity(context.encoded, point, share, index) / self.stride, target / self.stride
        )

    def sample(
        self, context: Context, noise: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        return torch.stack(list(self.stream(context, noise, solver_config)), dim=1)

    def stream(
        self, context: Context, noise: Tensor, solver_config: SolverConfig
    ) -> Iterator[Tensor]:
        point = self.history(context)[:, -1] + START_NOISE * self.stride * noise[:, 0]
        conditions, (centre, scale), units = (
            self.conditions(context),
            self._units(),
            self.action_units,
        )
        next(conditions)
        for index in range(noise.shape[1]):
            encoded, at = conditions.send(point), torch.full_like(point[:, 0], index)
            for step in range(solver_config.N):
                share = torch.full_like(at, step / solver_config.N)
                point = point + self.velocity(encoded, point, share, at) / solver_config.N
            yield (point * scale + centre - units.mean[index]) / units.scale[index]

    def evaluations(self, solver_config: SolverConfig) -> int:
        return solver_config.N * len(self.action_units.mean)

    def conditions(self, context: Context) -> Generator[Tensor, Tensor, None]:
        """Is sent each node as the flow reaches it, and yields what the next stretch is given."""
        while True:
            yield context.encoded

    def velocity(self, encoded: Tensor, point: Tensor, share: Tensor, index: Tensor) -> Tensor:
        inputs = torch.cat([point, share[..., None]], dim=-1)
        return self.stride * self.head(encoded, inputs, index / len(self.action_units.mean))

    def tube(self, start: Tensor, end: Tensor, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A point near the stretch from `start` to `end`, its share of the way and its velocity."""
        share = torch.rand(index.shape) * (torch.rand(index.shape) < 0.5)  # N=1 sees only nodes
        off = self.scatter(index + share)
        return start.lerp(end, share[..., None]) + off, share, end - start - PULL * off

    def scatter(self, time: Tensor) -> Tensor:
        """A draw of the offset [..., A] from a demonstration, which narrows as the flow goes on."""
        width = START_NOISE * self.stride * (-PULL * time).exp()[..., None]
        return torch.randn_like(width) * width

    def history(self, context: Context) -> Tensor:
        """[B, PAST_ACTIONS, A]. Before the episode, a chunk's usual first action stands in."""
        centre, scale = self._units()
        return (
            context.past.where(~context.past.isnan(), self.action_units.mean[0]) - centre
        ) / scale

    def nodes(self, context: Context, chunk: Tensor) -> Tensor:
        """[B, 1 + H, A]: the last action, then the chunk."""
        centre, scale = self._units()
        ahead = (self.action_units.undo(chunk) - centre) / scale
        return torch.cat([self.history(context)[:, -1:], ahead], dim=1)

    def _units(self) -> tuple[Tensor, Tensor]:
        """One centre and scale for the whole path; a chunk's units have one for each index."""
        return self.action_units.mean.mean(dim=0), self.action_units.scale.mean(dim=0)
