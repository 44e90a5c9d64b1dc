"""Transforms that are applied to an action chunk after it has been unnormalized.

Each transform takes a chunk [B, H, A] (B observations, H actions of A numbers) and the raw state
[B, D] of the observations that it was predicted from. Transforms keep no state between calls.
`undo` is the inverse, which real-time chunking needs to map earlier actions back into the model's
own space.

Checkpoint hashes include each transform's `__str__`, so that text must not change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.errors import InputError

POSE_SIZE = 9  # a position, then the first two rows of a rotation matrix


class AddState(nn.Module):
    """Turns relative actions into absolute targets by adding the state.

    State dimension `states[i]` is added to action dimension `actions[i]`.
    """

    actions: Tensor
    states: Tensor

    def __init__(self, actions: Sequence[int], states: Sequence[int], state_dim: int) -> None:
        super().__init__()
        if len(actions) != len(states) or max(states, default=0) >= state_dim:
            raise InputError(
                f"The checkpoint's actions {list(actions)} are relative to its state, but the "
                "state has no such numbers."
            )
        self.state_dim = state_dim
        self.register_buffer("actions", torch.tensor(actions, dtype=torch.long))
        self.register_buffer("states", torch.tensor(states, dtype=torch.long))

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk with the state added to its relative dimensions."""
        reference = state[:, None, self.states].expand(-1, chunk.shape[1], -1)
        return chunk.index_add(2, self.actions, reference)

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk with the state subtracted again."""
        return self(chunk, -state)

    def __str__(self) -> str:
        return (
            f"The model gives actions {self.actions.tolist()} as offsets; "
            f"state {self.states.tolist()} of the same observation is added."
        )


class ComposePose(nn.Module):
    """Converts a pose in the end effector's frame into a pose in the robot base's frame.

    A pose is 9 numbers: the position, then the first two rows of the rotation matrix. It starts at
    index `action_at` of an action. The end effector's own pose starts at `state_at` in the state.
    """

    def __init__(self, action_at: int, state_at: int) -> None:
        super().__init__()
        self.action_at = action_at
        self.state_at = state_at
        self.action_slice = slice(action_at, action_at + POSE_SIZE)
        self.state_slice = slice(state_at, state_at + POSE_SIZE)

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk with its poses in the base's frame."""
        relative_pose = chunk[..., self.action_slice]
        effector_pose = state[:, None, self.state_slice]
        to_base = _rotation_matrix(effector_pose)
        position = (to_base @ relative_pose[..., :3, None])[..., 0] + effector_pose[..., :3]
        return self._with_pose(chunk, position, to_base @ _rotation_matrix(relative_pose))

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk with its poses in the end effector's frame again."""
        absolute_pose = chunk[..., self.action_slice]
        effector_pose = state[:, None, self.state_slice]
        to_effector = _rotation_matrix(effector_pose).mT
        position = (to_effector @ (absolute_pose - effector_pose)[..., :3, None])[..., 0]
        return self._with_pose(chunk, position, to_effector @ _rotation_matrix(absolute_pose))

    def _with_pose(self, chunk: Tensor, position: Tensor, rotation: Tensor) -> Tensor:
        """Return a copy of the chunk with this position [B, H, 3] and rotation [B, H, 3, 3]."""
        rotation_rows = rotation[..., :2, :].flatten(-2)
        before = chunk[..., : self.action_slice.start]
        after = chunk[..., self.action_slice.stop :]
        return torch.cat([before, position, rotation_rows, after], dim=-1)

    def __str__(self) -> str:
        last = self.action_at + POSE_SIZE - 1
        return (
            f"The model gives actions {self.action_at} to {last} as a pose in "
            "the end effector's frame; it is composed with the same observation's pose."
        )


class LiberoGripper(nn.Module):
    """Converts the gripper action at `index` to LIBERO's convention.

    The model gives 0 for closed and 1 for open. LIBERO takes +1 for closed and −1 for open.
    """

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk with its gripper action thresholded to ±1."""
        chunk = chunk.clone()
        chunk[..., self.index] = (1 - 2 * chunk[..., self.index]).sign()
        return chunk

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk with its gripper action on the model's scale of 0 to 1."""
        chunk = chunk.clone()
        chunk[..., self.index] = (1 - chunk[..., self.index]) / 2
        return chunk

    def __str__(self) -> str:
        return f"Action {self.index} is the gripper, turned into −1 for open and +1 for closed."


class ConvertGripper(nn.Module):
    """Maps the gripper actions at `indices` linearly from the model's values to the robot's.

    `model` and `robot` each hold the value that opens the gripper, then the one that closes it.
    """

    def __init__(
        self, indices: Sequence[int], model: Sequence[float], robot: Sequence[float]
    ) -> None:
        super().__init__()
        self.indices = sorted(set(indices))
        self.model = tuple(model)
        self.robot = tuple(robot)

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk with its gripper actions in the robot's values."""
        return self._rescaled(chunk, self.model, self.robot)

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk with its gripper actions in the model's values."""
        return self._rescaled(chunk, self.robot, self.model)

    def _rescaled(self, chunk: Tensor, source: Sequence[float], target: Sequence[float]) -> Tensor:
        """Return a copy of the chunk, its grippers moved from one (open, closed) to another."""
        source_open, source_closed = source
        target_open, target_closed = target
        scale = (target_closed - target_open) / (source_closed - source_open)
        chunk = chunk.clone()
        for index in self.indices:
            chunk[..., index] = target_open + (chunk[..., index] - source_open) * scale
        return chunk

    def __str__(self) -> str:
        model_open, model_closed = self.model
        robot_open, robot_closed = self.robot
        return (
            f"Actions {self.indices} are grippers: {model_open:g} (open) becomes {robot_open:g}, "
            f"and {model_closed:g} (closed) becomes {robot_closed:g}."
        )


def _rotation_matrix(pose: Tensor) -> Tensor:
    """Return the rotation matrix [..., 3, 3] of a pose [..., 9], by Gram–Schmidt on its rows."""
    first_row = F.normalize(pose[..., 3:6], dim=-1)
    second_row = pose[..., 6:9]
    overlap = (first_row * second_row).sum(-1, keepdim=True)
    second_row = F.normalize(second_row - overlap * first_row, dim=-1)
    third_row = torch.linalg.cross(first_row, second_row)
    return torch.stack([first_row, second_row, third_row], dim=-2)
