"""The start of a stored episode, played again for env_changes.py. This runs in a worker."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatune.envs.base import Environment, Episode, Step, checked_copy, summarize_reset
from vlatune.envs.gym import GymEnvironment

# Contact can amplify another machine's rounding, so only the start of an episode must repeat.
REPLAYED_STEPS = 50


class Check(NamedTuple):
    """One stored episode, to try again."""

    episode: Episode
    cameras: tuple[str, ...]
    actions: bytes
    rewards: bytes
    renders: bool = False  # at every step, and not only at the reset

    def __str__(self) -> str:
        return f"The replay of episode {self.episode.index} of {self.episode.task}"


class Replay(NamedTuple):
    start: Mapping[str, Any]  # see `outline`
    rewards: Sequence[float]
    success: bool | None  # None if the episode was not replayed to its end
    once_misread: Sequence[str] = ()  # cameras for which version 0.1.0 took render()'s picture
    finds_instruction: bool = False  # in a place where that version did not look


def replay_start(env: Environment, check: Check) -> Replay:
    first = checked_copy(env.reset(check.episode, check.cameras), env.spec, check.cameras)
    misread = []
    finds_instruction = False
    if isinstance(env, GymEnvironment):
        misread = [
            camera
            for camera in sorted(env.nested_cameras & set(check.cameras))
            if not np.array_equal(first.images[camera], env.env.render())
        ]
        finds_instruction = first.prompt == env.instruction(*env.beginning)
    count = len(np.frombuffer(check.rewards, "<f8"))
    actions = np.frombuffer(check.actions, "<f4").reshape(count, -1)
    steps: list[Step] = []
    for action in actions[:REPLAYED_STEPS]:
        steps += env.run(action[None].copy(), check.cameras if check.renders else ())
        if steps[-1].success or steps[-1].failure:
            break
    success = bool(steps[-1].success) if count <= REPLAYED_STEPS or steps[-1].success else None
    rewards = [float(step.reward) for step in steps]
    return Replay(summarize_reset(first), rewards, success, misread, finds_instruction)
