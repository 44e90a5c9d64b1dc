"""The coordinates that a small policy works in. States are [B, D], and chunks [B, H, A]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class CoordinateFrame(nn.Module):
    """The state as it is, and the `anchored` action dimensions as offsets from the state's own."""

    def __init__(self, anchored: Sequence[int] = ()) -> None:
        super().__init__()
        self.anchored = list(anchored)

    def features(self, state: Tensor) -> Tensor:
        return state

    def to_local(self, state: Tensor, chunk: Tensor) -> Tensor:
        return self._shift(chunk, -state)

    def to_world(self, state: Tensor, chunk: Tensor) -> Tensor:
        return self._shift(chunk, state)

    def augment(self, state: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor]:
        """Training examples, some swapped for others that the task's symmetry makes as valid."""
        return state, chunk

    def _shift(self, chunk: Tensor, by: Tensor) -> Tensor:
        chunk = chunk.clone()
        chunk[..., self.anchored] += by[:, None, self.anchored]
        return chunk


class PushTFrame(CoordinateFrame):
    """Everything as seen from the block, where a push looks the same anywhere on the table."""

    SIZE = 512.0  # of the table, in pixels; the goal is at its centre
    GOAL_ANGLE = math.pi / 4
    AGENT_RADIUS = 15.0
    low: Tensor
    high: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Corners of the T's bar and stem, in the block's frame.
        self.register_buffer("low", torch.tensor([[-60.0, 0], [-15, 30]]), persistent=False)
        self.register_buffer("high", torch.tensor([[60.0, 30], [15, 120]]), persistent=False)

    def features(self, state: Tensor) -> Tensor:
        block, angle = state[:, None, 2:4], state[:, 4:]
        points = torch.stack([state[:, :2], torch.full_like(state[:, :2], self.SIZE / 2)], dim=1)
        agent, goal = _rotate(points - block, -angle).unbind(1)
        turn = angle - self.GOAL_ANGLE
        sine = turn.sin()
        gap = agent[:, None] - agent[:, None].clamp(self.low, self.high)  # to each rectangle
        clearance = gap.square().sum(dim=2).sqrt() - self.AGENT_RADIUS
        coarse = [state[:, :4], agent, goal, sine, turn.cos()]
        # These saturate, and so magnify the last few pixels before a contact or the goal.
        fine = torch.cat([goal / 15, sine * 6, gap.flatten(1) / 25], dim=1).tanh()
        return torch.cat([*coarse, fine, (clearance / -10).exp().clamp(max=2)], dim=1)

    def to_local(self, state: Tensor, chunk: Tensor) -> Tensor:
        return _rotate(chunk - state[:, None, :2], -state[:, 4:])

    def to_world(self, state: Tensor, chunk: Tensor) -> Tensor:
        return (_rotate(chunk, state[:, 4:]) + state[:, None, :2]).clamp(0, self.SIZE)

    def augment(self, state: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor]:
        """Mirror half the examples in the goal's axis, which is a diagonal of the table."""
        positions = self.SIZE - state[:, [1, 0, 3, 2]]
        mirrored = torch.cat([positions, 2 * self.GOAL_ANGLE - state[:, 4:]], dim=1)
        flip = torch.rand_like(state[:, :1]) < 0.5
        return (
            torch.where(flip, mirrored, state),
            torch.where(flip[:, None], self.SIZE - chunk.flip(2), chunk),
        )


def _rotate(points: Tensor, angle: Tensor) -> Tensor:
    """`points` [B, P, 2], turned by `angle` [B, 1]."""
    x, y = points.unbind(2)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=2)
