"""Record the policy, cameras and robot that a setting was measured with, and report changes.

A setting is one value for each tunable knob. A profile is the file in which `vlatune tune` saves
the setting that it chose.
"""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from vlatune.config import StrictModel

# The keys of `Fingerprint.preprocessing` that say how this vlatune runs the checkpoint differently
# from 0.1.0. Each holds clauses in words, by name. See `ProcessorConfig.corrections`.
CORRECTIONS = "corrections"
NON_SQUARE_CORRECTIONS = "non_square_corrections"


class Fingerprint(StrictModel):
    """What a setting was measured with. A run and its profile store the same fingerprint.

    The fields are plain data and not one hash, so that a message can say what changed. A value
    that is missing from either side is not compared.
    """

    weights: str | None = None  # the checkpoint's hash
    hardware: str | None = None  # the name of the GPU or CPU
    # A VLA's resizing, prompt format, tokenizer and normalization statistics.
    preprocessing: dict[str, Any] = Field(default_factory=dict)
    # The chunk length, the sizes, and the meaning, kind, gripper and rate of the actions.
    actions: dict[str, Any] = Field(default_factory=dict)
    cameras: tuple[str, ...] | None = None  # the policy's camera names, in the order of its inputs
    # The environment's or robot's camera that fed each of the policy's cameras.
    camera_sources: dict[str, str] = Field(default_factory=dict)
    cameras_offered: tuple[str, ...] = ()  # all the cameras that the environment or robot had
    frame_size: tuple[int, int] | None = None  # the (height, width) of the largest image
    robot: dict[str, Any] = Field(default_factory=dict)  # its geometry, limits and cameras

    def policy_changes(self, now: "Fingerprint") -> list[str]:
        """Describe each way in which the policy in `now` differs from the one that was measured.

        The weights are not included. Callers compare their hash separately.
        """
        preprocessing = {
            key: value
            for key, value in self.preprocessing.items()
            if key not in (CORRECTIONS, NON_SQUARE_CORRECTIONS)
        }
        changes = _describe_changes("the preprocessing's", preprocessing, now.preprocessing)
        if self.cameras is not None and now.cameras is not None:
            changes += _describe_changes(
                "the", {"camera order": self.cameras}, {"camera order": now.cameras}
            )
        changes += _describe_changes("the policy's", self.actions, now.actions)
        return changes

    def corrections_since(self, now: Mapping[str, Any], has_square_frames: bool) -> list[str]:
        """Describe how vlatune has corrected its running of the checkpoint since the measurement.

        `now` is the policy's present preprocessing. A measurement that records corrections, even
        none, was made by a vlatune that had them, so any difference has another cause.
        """
        if CORRECTIONS in self.preprocessing:
            return []
        clauses = list(now.get(CORRECTIONS, {}).values())
        if not has_square_frames:
            clauses += now.get(NON_SQUARE_CORRECTIONS, {}).values()
        return clauses

    def robot_changes(self, now: Mapping[str, Any]) -> list[str]:
        """Describe each way in which the robot `now` differs from the one that was measured."""
        return _describe_changes("the robot's", self.robot, now)


def _describe_changes(owner: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return "<owner> <key> was ... and is now ..." for each shared key whose value differs."""
    return [
        f"{owner} {key} was {json.dumps(value)} and is now {json.dumps(now[key])}"
        for key, value in before.items()
        if key in now and _comparable(value) != _comparable(now[key])
    ]


def _comparable(value: Any) -> Any:
    """Remove differences that mean nothing: letter case, spacing, and tuple versus list.

    A tuple comes back from TOML or JSON as a list.
    """
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return value.casefold().split() if isinstance(value, str) else value
