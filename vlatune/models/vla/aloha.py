"""openpi's `adapt_to_pi`: converts between an ALOHA robot's units and those of pi's base models.

A state or an action is 14 numbers: 6 joints and a gripper for the left arm, then the same for the
right. In pi's units each shoulder and elbow turns the other way, and a gripper is its servo's
angle. ALOHA reports the gripper as the fingers' opening, and commands it as an angle, both scaled
to run from 0 to 1.

Checkpoint hashes include each class's `__str__`, so that text must not change.
"""

from typing import NamedTuple, Self

from torch import Tensor, nn

from vlatune.models.transforms.actions import AddState
from vlatune.models.transforms.normalization import Normalizer
from vlatune.models.vla.serialize import StoredClass, same_names

SIZE = 14
REVERSED_JOINTS = [1, 2, 8, 9]
GRIPPERS = [6, 13]
# The linkage that turns the servo's angle into the position of a finger, in meters.
HORN_RADIUS = 0.022
LINK_LENGTH = 0.036


class Scale(NamedTuple):
    """A linear scale, given by the physical values that 0 and 1 stand for."""

    zero: float
    one: float

    def to_physical(self, scaled: Tensor) -> Tensor:
        """Convert values on this scale into meters or radians."""
        return self.zero + scaled * (self.one - self.zero)

    def from_physical(self, physical: Tensor) -> Tensor:
        """Convert meters or radians into values on this scale."""
        return (physical - self.zero) / (self.one - self.zero)


ALOHA_STATE_METERS = Scale(0.01844, 0.058)
ALOHA_ACTION_RADIANS = Scale(-0.6213, 1.491)
PI_STATE_RADIANS = Scale(0.5476, 1.6296)
PI_ACTION_RADIANS = Scale(0.5476, 1.5476)
OLD_PI_RADIANS = Scale(0.4, 1.5)  # of both states and actions, in openpi before 2025-07-08


def state_to_pi(state: Tensor, old_gripper: bool) -> Tensor:
    """Convert ALOHA's state [..., 14] into pi's units."""
    # The arcsine is steep where the gripper is wide open, so this needs float64.
    finger = ALOHA_STATE_METERS.to_physical(state[..., GRIPPERS].double())
    sine = (HORN_RADIUS**2 + finger**2 - LINK_LENGTH**2) / (2 * HORN_RADIUS * finger)
    scale = OLD_PI_RADIANS if old_gripper else PI_STATE_RADIANS
    return _reversed_with_grippers(state, scale.from_physical(sine.clamp(-1, 1).asin()))


def state_from_pi(state: Tensor, old_gripper: bool) -> Tensor:
    """Undo `state_to_pi`, for a gripper within the linkage's reach."""
    scale = OLD_PI_RADIANS if old_gripper else PI_STATE_RADIANS
    angle = scale.to_physical(state[..., GRIPPERS])
    link_reach = (LINK_LENGTH**2 - (HORN_RADIUS * angle.cos()) ** 2).sqrt()
    finger = HORN_RADIUS * angle.sin() + link_reach
    return _reversed_with_grippers(state, ALOHA_STATE_METERS.from_physical(finger))


class AlohaStateNormalizer(Normalizer):
    """Normalizes ALOHA's state with statistics that are in pi's units."""

    def __init__(
        self, mode: str, offset: Tensor, unit: Tensor, shift: Tensor, old_gripper: bool
    ) -> None:
        super().__init__(mode, offset, unit, shift)
        self.old_gripper = old_gripper

    @classmethod
    def wrapping(cls, normalizer: Normalizer, old_gripper: bool) -> Self:
        """Return a normalizer that converts to pi's units and then does what `normalizer` does."""
        return cls(
            mode=normalizer.mode,
            offset=normalizer.offset,
            unit=normalizer.unit,
            shift=normalizer.shift,
            old_gripper=old_gripper,
        )

    def normalize(self, values: Tensor) -> Tensor:
        """Convert ALOHA's state [..., 14] to the model's scale."""
        return super().normalize(state_to_pi(values, self.old_gripper))

    def unnormalize(self, normalized: Tensor) -> Tensor:
        """Convert a state [..., 14] on the model's scale back to ALOHA's units."""
        return state_from_pi(super().unnormalize(normalized), self.old_gripper)

    def __str__(self) -> str:
        return f"{super().__str__()}, after adapt_to_pi"


class AlohaActions(nn.Module):
    """An action transform that converts a chunk in pi's units into ALOHA's.

    Relative actions are offsets from the state in pi's units, so this also applies `add_state`.
    """

    def __init__(self, add_state: AddState | None, old_gripper: bool) -> None:
        super().__init__()
        self.add_state = add_state
        self.old_gripper = old_gripper
        self.pi_scale = OLD_PI_RADIANS if old_gripper else PI_ACTION_RADIANS

    def forward(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk [B, H, 14] as targets for ALOHA, whose state is [B, 14]."""
        if self.add_state is not None:
            chunk = self.add_state(chunk, state_to_pi(state, self.old_gripper))
        angles = self.pi_scale.to_physical(chunk[..., GRIPPERS])
        return _reversed_with_grippers(chunk, ALOHA_ACTION_RADIANS.from_physical(angles))

    def undo(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Return the chunk in pi's units again."""
        angles = ALOHA_ACTION_RADIANS.to_physical(chunk[..., GRIPPERS])
        chunk = _reversed_with_grippers(chunk, self.pi_scale.from_physical(angles))
        if self.add_state is not None:
            chunk = self.add_state.undo(chunk, state_to_pi(state, self.old_gripper))
        return chunk

    def __str__(self) -> str:
        scale = "its scale before July 2025" if self.old_gripper else "its present scale"
        conversion = (
            f"As with openpi's adapt_to_pi, joints {REVERSED_JOINTS} change sign, and grippers "
            f"{GRIPPERS} are converted to ALOHA's units by {scale}."
        )
        return conversion if self.add_state is None else f"{self.add_state} {conversion}"


# How these classes appear in export.json.
STORED_CLASSES = (
    StoredClass(
        "AlohaState",
        AlohaStateNormalizer,
        same_names("mode", "offset", "unit", "shift", "old_gripper"),
    ),
    StoredClass("AlohaActions", AlohaActions, same_names("add_state", "old_gripper")),
)


def _reversed_with_grippers(values: Tensor, grippers: Tensor) -> Tensor:
    """Return a copy of `values` [..., 14] with four joints reversed and these grippers [..., 2]."""
    converted = values.clone()
    converted[..., REVERSED_JOINTS] = -values[..., REVERSED_JOINTS]
    converted[..., GRIPPERS] = grippers.to(values.dtype)
    return converted
