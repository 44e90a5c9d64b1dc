"""The coordinate frames in which a small policy sees states and predicts actions.

"World" coordinates are the robot's own. "Local" coordinates are relative to the current state,
which makes actions easier to learn. States are [B, D], and action chunks are [B, H, A].

B is the batch size, D the state's size, H the chunk's length and A the action's size.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class CoordinateFrame(nn.Module):
    """The default frame, which works for any robot.

    Each action dimension listed in `anchored` becomes an offset from the state dimension of the
    same index. The state and the other action dimensions are left unchanged.
    """

    def __init__(self, anchored: Sequence[int] = ()) -> None:
        super().__init__()
        self.anchored = list(anchored)

    def features(self, state: Tensor) -> Tensor:
        """Return the features [B, F] that the network sees in place of the state."""
        return state

    def to_local(self, state: Tensor, chunk: Tensor) -> Tensor:
        """Convert actions from world coordinates to local ones."""
        return self._add_to_anchored(chunk, -state)

    def to_world(self, state: Tensor, chunk: Tensor) -> Tensor:
        """Convert actions from local coordinates to world ones."""
        return self._add_to_anchored(chunk, state)

    def augment(self, state: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor]:
        """Replace some training examples with symmetric ones. This frame knows no symmetry."""
        return state, chunk

    def _add_to_anchored(self, chunk: Tensor, offset: Tensor) -> Tensor:
        """Return a copy of `chunk` with `offset` [B, D] added to its anchored dimensions."""
        chunk = chunk.clone()
        chunk[..., self.anchored] += offset[:, None, self.anchored]
        return chunk


class PushTFrame(CoordinateFrame):
    """A frame for Push-T that turns with the block, so a push looks the same anywhere on the table.

    The state is the agent's x and y, then the block's x, y and angle, in pixels and radians.
    An action is a target position for the agent.
    """

    TABLE_SIZE = 512.0  # in pixels; the goal is at the table's center
    GOAL_ANGLE = math.pi / 4
    AGENT_RADIUS = 15.0  # in pixels

    # The opposite corners [2, 2] of the T's two rectangles, bar then stem, in the block's frame.
    low: Tensor
    high: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("low", torch.tensor([[-60.0, 0], [-15, 30]]), persistent=False)
        self.register_buffer("high", torch.tensor([[60.0, 30], [15, 120]]), persistent=False)

    def features(self, state: Tensor) -> Tensor:
        """Return the positions in the state, and the agent and the goal relative to the block."""
        block_position = state[:, None, 2:4]
        block_angle = state[:, 4:]
        agent_position = state[:, :2]
        goal_position = torch.full_like(agent_position, self.TABLE_SIZE / 2)
        points = torch.stack([agent_position, goal_position], dim=1)
        agent, goal = _rotate(points - block_position, -block_angle).unbind(1)
        angle_error = block_angle - self.GOAL_ANGLE
        sine = angle_error.sin()

        # `gap` [B, 2, 2] points from the nearest point of each rectangle to the agent's center.
        gap = agent[:, None] - agent[:, None].clamp(self.low, self.high)
        clearance = gap.square().sum(dim=2).sqrt() - self.AGENT_RADIUS

        coarse = [state[:, :4], agent, goal, sine, angle_error.cos()]
        # These features saturate at a distance, so they magnify the last few pixels before the
        # agent touches the block or the block reaches the goal.
        fine = torch.cat([goal / 15, sine * 6, gap.flatten(1) / 25], dim=1).tanh()
        closeness = (clearance / -10).exp().clamp(max=2)
        return torch.cat([*coarse, fine, closeness], dim=1)

    def to_local(self, state: Tensor, chunk: Tensor) -> Tensor:
        """Express targets as offsets from the agent, along the block's axes."""
        return _rotate(chunk - state[:, None, :2], -state[:, 4:])

    def to_world(self, state: Tensor, chunk: Tensor) -> Tensor:
        """Invert `to_local`, and clip the targets to the table."""
        targets = _rotate(chunk, state[:, 4:]) + state[:, None, :2]
        return targets.clamp(0, self.TABLE_SIZE)

    def augment(self, state: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor]:
        """Mirror about half of the examples in the goal's axis, a diagonal of the table."""
        # The reflection takes (x, y) to (TABLE_SIZE − y, TABLE_SIZE − x).
        mirrored_positions = self.TABLE_SIZE - state[:, [1, 0, 3, 2]]
        mirrored_angle = 2 * self.GOAL_ANGLE - state[:, 4:]
        mirrored_state = torch.cat([mirrored_positions, mirrored_angle], dim=1)
        mirrored_chunk = self.TABLE_SIZE - chunk.flip(2)
        is_mirrored = torch.rand_like(state[:, :1]) < 0.5
        return (
            torch.where(is_mirrored, mirrored_state, state),
            torch.where(is_mirrored[:, None], mirrored_chunk, chunk),
        )


def _rotate(points: Tensor, angle: Tensor) -> Tensor:
    """Rotate `points` [B, P, 2] about the origin by `angle` [B, 1], in radians."""
    x, y = points.unbind(2)
    cos = angle.cos()
    sin = angle.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=2)
