"""The records that go to and from whatever runs episodes: a job, and its result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vlatune.arrays import Array
from vlatune.control.setting import Setting
from vlatune.envs.base import Episode
from vlatune.observation import Observation


class EpisodeJob(NamedTuple):
    """A request to run one episode at one setting."""

    setting: Setting
    episode: Episode
    keep_observations: bool = False  # Whether the result should include what the policy observed.
    prompt: str = ""  # If given, this replaces the environment's own instruction.

    def __str__(self) -> str:
        return f"Episode {self.episode.index} of {self.episode.task} at {self.setting}"


class EpisodeResult(NamedTuple):
    """The record of a finished episode."""

    job: EpisodeJob
    success: bool
    replans: int  # The number of times that the policy was asked for an action chunk.
    actions: Array  # [steps, action dimensions], as executed.
    rewards: Array  # [steps]
    tallies: dict[str, float]  # Named counts and sums, which can be added up over episodes.
    seconds: float  # The time that the worker spent stepping this episode.
    observations: Observation | None  # A row per replan, if the job has `keep_observations`.
    # With the next two, sweep/env_changes.py notices that a user's own environment has changed.
    start: Mapping[str, Any] | None = None  # The first step's state, prompt and mean image colors.
    files: Mapping[str, bool] = {}  # Each data file opened so far, and whether it was only read.
