"""What is done to a chunk [B, H, A] after its units are restored.

Each step gets the raw state [B, D] of the chunk's own observation, and remembers nothing.
`undo` is its inverse, for real-time chunking.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.errors import InputError


class AddState(nn.Module):
    """Offsets from the state become absolute targets."""

    actions: Tensor
    states: Tensor

    def __init__(self, actions: Sequence[int], states: Sequence[int], state_dim: int) -> None:
        super().__init__()
        if len(actions) != len(states) or max(states, default=0) >= state_dim:
            raise InputError(
                f"Its actions {list(actions)} are relative to a state that has no such numbers."
            )
        self.state_dim = state_dim
        self.register_buffer("actions", torch.tensor(actions, dtype=torch.long))
        self.register_buffer("states", torch.tensor(states, dtype=torch.long))

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        anchor = state[:, None, self.states].expand(-1, chunk.shape[1], -1)
        return chunk.index_add(2, self.actions, anchor)

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        return self(chunk, -state)

    def __str__(self) -> str:
        return (
            f"The model gives actions {self.actions.tolist()} as offsets; "
            f"state {self.states.tolist()} of the same observation is added."
        )


class ComposePose(nn.Module):
    """A pose in the end effector's frame becomes one in the base's.

    A pose is 9 numbers: the position, then the first two rows of the rotation matrix.
    """

    def __init__(self, action_at: int, state_at: int) -> None:
        super().__init__()
        self.action_at, self.state_at = action_at, state_at
        self.action, self.state = slice(action_at, action_at + 9), slice(state_at, state_at + 9)

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        relative, anchor = chunk[..., self.action], state[:, None, self.state]
        frame = _rotation(anchor)
        position = (frame @ relative[..., :3, None])[..., 0] + anchor[..., :3]
        return self._with_pose(chunk, position, frame @ _rotation(relative))

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        absolute, anchor = chunk[..., self.action], state[:, None, self.state]
        back = _rotation(anchor).mT
        position = (back @ (absolute - anchor)[..., :3, None])[..., 0]
        return self._with_pose(chunk, position, back @ _rotation(absolute))

    def _with_pose(self, chunk: Tensor, position: Tensor, rotation: Tensor) -> Tensor:
        rows = rotation[..., :2, :].flatten(-2)
        before, after = chunk[..., : self.action.start], chunk[..., self.action.stop :]
        return torch.cat([before, position, rows, after], dim=-1)

    def __str__(self) -> str:
        return (
            f"The model gives actions {self.action.start} to {self.action.stop - 1} as a pose in "
            "the end effector's frame; it is composed with the same observation's pose."
        )


class LiberoGripper(nn.Module):
    """From 0 closed and 1 open to LIBERO's +1 closed and −1 open."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        chunk = chunk.clone()
        chunk[..., self.index] = (1 - 2 * chunk[..., self.index]).sign()
        return chunk

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        chunk = chunk.clone()
        chunk[..., self.index] = (1 - chunk[..., self.index]) / 2
        return chunk

    def __str__(self) -> str:
        return f"Action {self.index} is the gripper, turned into −1 for open and +1 for closed."


def _rotation(pose: Tensor) -> Tensor:
    first, second = F.normalize(pose[..., 3:6], dim=-1), pose[..., 6:9]
    second = F.normalize(second - (first * second).sum(-1, keepdim=True) * first, dim=-1)
    return torch.stack([first, second, torch.linalg.cross(first, second)], dim=-2)
