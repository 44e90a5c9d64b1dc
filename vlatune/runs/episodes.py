"""An episode to run, and the result of running it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vlatune.control.setting import Setting
from vlatune.envs.base import Episode
from vlatune.spec import Array, Observation


class EpisodeJob(NamedTuple):
    setting: Setting
    episode: Episode
    keep_observations: bool = False
    prompt: str = ""  # in place of the environment's own

    def __str__(self) -> str:
        return f"Episode {self.episode.index} of {self.episode.task} at {self.setting}"


class EpisodeResult(NamedTuple):
    """A finished episode."""

    job: EpisodeJob
    success: bool
    replans: int
    actions: Array  # [steps, A], as executed
    rewards: Array  # [steps]
    tallies: dict[str, float]  # counts and sums, which add up over episodes
    seconds: float  # that the worker spent on its steps
    observations: Observation | None  # one a replan, if the job keeps them
    # These two are for a user's own environment. See env_changes.py.
    start: Mapping[str, Any] | None = None
    files: Mapping[str, bool] = {}
