"""A card's `data_config`: what GR00T N1.5 keeps in a Python class, and not in its checkpoints."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from vlatune.config import StrictModel, one_of
from vlatune.errors import InputError

# NVIDIA's normalization modes, its sine and cosine transform, and two of its target rotations.
MODES = ("min_max", "mean_std", "q99", "binary", "none", "sin_cos", "rotation_6d", "axis_angle")

Keys = Annotated[tuple[str, ...], Field(min_length=1)]
Mode = Annotated[str, one_of("mode", MODES)]


class GrootDataConfig(StrictModel):
    """The cameras and groups that an N1.5 model reads and predicts, in order, and their encodings.

    Keys are written without NVIDIA's prefixes, as "gripper" for "state.gripper".
    """

    video_keys: Keys
    state_keys: Keys
    action_keys: Keys
    state_modes: dict[str, Mode]  # by key; a card may give one mode for them all
    action_modes: dict[str, Mode]
    crop_scale: Annotated[float, Field(gt=0, le=1)] = 0.95  # the `scale` of its VideoCrop
    libero_gripper: bool = False  # the action "gripper" is 0 for closed and 1 for open, on LIBERO

    @model_validator(mode="before")
    @classmethod
    def _spread_single_modes(cls, values: Any) -> Any:
        """Replace a single mode by a table that gives it to every key."""
        values = dict(values)
        for modality in ("state", "action"):
            mode = values.get(f"{modality}_modes")
            keys = values.get(f"{modality}_keys")
            if isinstance(mode, str) and isinstance(keys, list | tuple):
                values[f"{modality}_modes"] = dict.fromkeys(map(str, keys), mode)
        return values

    @model_validator(mode="after")
    def _require_one_mode_per_key(self) -> Self:
        for modality in ("state", "action"):
            keys = getattr(self, f"{modality}_keys")
            if sorted(keys) != sorted(getattr(self, f"{modality}_modes")):
                raise InputError(
                    f"{modality}_modes must have one mode for each of {modality}_keys, and no key "
                    'may be repeated. Use the mode "none" for a group that is not normalized.'
                )
        return self


def _parse_table(value: Any) -> Any:
    """Validate a table here, so that its fault is reported and not that it is no name."""
    return GrootDataConfig.model_validate(value) if isinstance(value, Mapping) else value


DataConfigOrName = Annotated[str | GrootDataConfig, BeforeValidator(_parse_table)]
