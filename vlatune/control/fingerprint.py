"""What a setting was measured with. A run and its profile hold the same one."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from vlatune.config import StrictModel


class Fingerprint(StrictModel):
    """Plain data, so that a difference can be named. What it leaves out is not compared."""

    weights: str | None = None  # the checkpoint's hash
    hardware: str | None = None
    preprocessing: dict[str, Any] = Field(default_factory=dict)
    actions: dict[str, Any] = Field(default_factory=dict)
    cameras: tuple[str, ...] | None = None  # the policy's names, in the order of its inputs
    camera_sources: dict[str, str] = Field(default_factory=dict)  # what fed each of them
    cameras_offered: tuple[str, ...] = ()  # all that the environment or the robot had
    frame_size: tuple[int, int] | None = None  # the largest that the policy was given
    robot: dict[str, Any] = Field(default_factory=dict)

    def policy_changes(self, now: "Fingerprint") -> list[str]:
        """In words. The weights are checked apart, by their hash."""
        changes = _changes("the preprocessing's", self.preprocessing, now.preprocessing)
        if None not in (self.cameras, now.cameras):
            changes += _changes(
                "the", {"camera order": self.cameras}, {"camera order": now.cameras}
            )
        return changes + _changes("the policy's", self.actions, now.actions)

    def robot_changes(self, now: Mapping[str, Any]) -> list[str]:
        return _changes("the robot's", self.robot, now)


def _changes(owner: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{owner} {key} was {json.dumps(value)} and is now {json.dumps(now[key])}"
        for key, value in before.items()
        if key in now and _plain(value) != _plain(now[key])
    ]


def _plain(value: Any) -> Any:
    """TOML and JSON give lists for tuples. Letter case and spacing change no meaning."""
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.casefold().split() if isinstance(value, str) else value
