"""How GR00T N1.5 and N1.6 encode the groups of a state or an action, such as an arm and a gripper.

Each group has its own encoding. Most are affine, and are joined into one `JoinedNormalizer`. The
others pass through that normalizer unchanged, and a `StateFeature` or a `Threshold` follows it.

Shapes: B observations, H actions per chunk, A numbers per action, and D numbers per state.

Exports store these classes' constructor arguments, and checkpoint hashes include their `__str__`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.models.transforms.normalization import Normalizer, checked_statistic

SIN_COS = "sin_cos"
BINARY = "binary"
BINARY_THRESHOLD = 0.5
EULER_PREFIX = "euler_angles_"  # then the axes in order, as r, p and y
# The rotations that can be converted to `rotation_6d` (the first two rows of a rotation matrix),
# and how many numbers each has.
ROTATION_SIZES = {"quaternion": 4, "axis_angle": 3} | {
    EULER_PREFIX + axes: 3 for axes in ("rpy", "ryp", "pry", "pyr", "yrp", "ypr")
}


class JoinedNormalizer(Normalizer):
    """A normalizer that clips only some dimensions: those for which `clipped` is true."""

    clipped: Tensor

    def __init__(
        self, mode: str, offset: Tensor, unit: Tensor, shift: Tensor, clipped: Sequence[bool]
    ) -> None:
        super().__init__(mode, offset, unit, shift)
        self.register_buffer("clipped", torch.tensor(clipped, dtype=torch.bool))

    @classmethod
    def of(cls, groups: Sequence[Normalizer], horizon: int | None = None) -> Self:
        """Join the groups' normalizers in order.

        With a `horizon`, the statistics are [horizon, D], and a group may have a row per action.
        """

        def join(statistics: list[Tensor]) -> Tensor:
            if horizon is not None:
                statistics = [_rows_per_action(statistic, horizon) for statistic in statistics]
            return torch.cat(statistics, dim=-1)

        modes = [f"{group.mode}, clipped" if group.clip else group.mode for group in groups]
        return cls(
            mode=" / ".join(dict.fromkeys(modes)),
            offset=join([group.offset for group in groups]),
            unit=join([group.unit for group in groups]),
            shift=join([group.shift for group in groups]),
            clipped=[group.clip for group in groups for _ in range(group.size)],
        )

    def _clipped(self, normalized: Tensor) -> Tensor:
        return normalized.clamp(-1, 1).where(self.clipped, normalized)


@dataclass(frozen=True)
class StateFeature:
    """An encoding that is not affine, of the state's dimensions from `start` up to `stop`."""

    kind: str  # SIN_COS, BINARY, or the key of ROTATION_SIZES that the robot's rotation has
    start: int
    stop: int

    def encode(self, values: Tensor) -> Tensor:
        """Encode this group's values [B, stop − start]. The result may have more numbers."""
        if self.kind == SIN_COS:
            return torch.cat([values.sin(), values.cos()], dim=1)
        if self.kind == BINARY:
            return (values > BINARY_THRESHOLD).float()
        matrices = _rotation_matrices(self.kind, values.numpy())
        return torch.from_numpy(matrices[:, :2]).flatten(1).float()

    def __str__(self) -> str:
        encodings = {SIN_COS: "as sines and cosines", BINARY: "as 0 or 1"}
        encoding = encodings.get(self.kind, f"({self.kind}) as two rows of a rotation matrix")
        return f"The model reads state {self.start} to {self.stop - 1} {encoding}."


class Threshold(nn.Module):
    """An action transform that turns the actions at `indices` into 1 if over 0.5, and else 0."""

    indices: Tensor

    def __init__(self, indices: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("indices", torch.tensor(indices, dtype=torch.long))

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk [B, H, A] with those actions thresholded."""
        is_on = chunk[..., self.indices] > BINARY_THRESHOLD
        return chunk.index_copy(2, self.indices, is_on.to(chunk.dtype))

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk unchanged, since the model was trained on 0 and 1 themselves."""
        return chunk

    def __str__(self) -> str:
        return f"Actions {self.indices.tolist()} are rounded to 0 or 1."


def encode_state(state: Tensor, features: Sequence[StateFeature]) -> Tensor:
    """Replace each feature's dimensions of a normalized state [B, D] by their encoding."""
    parts = []
    position = 0
    for feature in features:
        parts.append(state[:, position : feature.start])
        parts.append(feature.encode(state[:, feature.start : feature.stop]))
        position = feature.stop
    parts.append(state[:, position:])
    return torch.cat(parts, dim=1)


def read_statistics(group: Mapping[str, Any], first: str, second: str) -> tuple[Tensor, Tensor]:
    """Return two of a group's statistics, such as its "mean" and its "std"."""
    first_values = checked_statistic(group[first])
    second_values = checked_statistic(group[second])
    if first_values.shape != second_values.shape:
        raise InputError(
            f"The checkpoint's statistics {first} and {second} differ in size. Compute them again."
        )
    return first_values, second_values


def unchanged_where_constant(normalizer: Normalizer) -> Normalizer:
    """Return a normalizer that leaves the dimensions which never varied in training as they are."""
    varies = normalizer.unit != 0
    return Normalizer(
        mode=normalizer.mode,
        offset=normalizer.offset.where(varies, 0),
        unit=normalizer.unit.where(varies, 1),
        shift=normalizer.shift,
        clip=normalizer.clip,
    )


def _rows_per_action(statistic: Tensor, horizon: int) -> Tensor:
    """Return a statistic [D] or [rows, D] as [horizon, D]."""
    rows = torch.atleast_2d(statistic)[:horizon]
    if len(rows) not in (1, horizon):
        raise InputError(
            f"The checkpoint's relative statistics cover {len(rows)} actions, but its chunks have "
            f"{horizon}. Compute them again."
        )
    return rows.expand(horizon, -1)


def _rotation_matrices(kind: str, values: Array) -> Array:
    """Convert rotations [B, size] to matrices [B, 3, 3], by PyTorch3D's conventions."""
    from scipy.spatial.transform import Rotation

    if kind == "axis_angle":
        return Rotation.from_rotvec(values).as_matrix()
    if kind == "quaternion":
        # The real part comes first, and SciPy takes it last. The all-zero state of a warm-up call
        # is no rotation at all, and is given the identity.
        real_last = np.roll(values, -1, axis=1)
        real_last[~real_last.any(axis=1), 3] = 1
        return Rotation.from_quat(real_last).as_matrix()
    axes = kind.removeprefix(EULER_PREFIX).translate(str.maketrans("rpy", "XYZ"))
    return Rotation.from_euler(axes, values).as_matrix()
