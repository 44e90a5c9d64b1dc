"""Replay the first steps of a stored episode in a worker, so that `env_changes` can compare."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatune.envs.base import Environment, Episode, Step, checked_copy, summarize_reset
from vlatune.envs.gym import GymEnvironment

# Contact can amplify another machine's rounding, so only the start of an episode must repeat.
REPLAYED_STEPS = 50


class ReplayCheck(NamedTuple):
    """A stored episode to replay."""

    episode: Episode
    cameras: tuple[str, ...]
    actions: bytes  # float32 [steps, action dimensions]
    rewards: bytes  # float64 [steps]
    renders_every_step: bool = False  # otherwise only the reset is rendered

    def __str__(self) -> str:
        return f"The replay of episode {self.episode.index} of {self.episode.task}"


class Replay(NamedTuple):
    """What an episode did in its first steps."""

    start: Mapping[str, Any]  # the first observation's "state", "prompt" and mean colors ("shades")
    rewards: Sequence[float]  # one per step
    success: bool | None  # None if the episode was not replayed to its end
    # The cameras for which version 0.1.0 wrongly took the image from render().
    misread_cameras: Sequence[str] = ()
    # Whether the environment keeps its instruction in a place where version 0.1.0 did not look.
    has_overlooked_instruction: bool = False


def replay_start(env: Environment, check: ReplayCheck) -> Replay:
    """Reset `env` to the stored episode, and execute up to `REPLAYED_STEPS` of its actions."""
    first_step = checked_copy(env.reset(check.episode, check.cameras), env.spec, check.cameras)
    misread_cameras = []
    has_overlooked_instruction = False
    if isinstance(env, GymEnvironment):
        misread_cameras = [
            camera
            for camera in sorted(env.nested_cameras & set(check.cameras))
            if not np.array_equal(first_step.images[camera], env.env.render())
        ]
        has_overlooked_instruction = first_step.prompt == env.episode_instruction()

    episode_length = len(np.frombuffer(check.rewards, "<f8"))
    actions = np.frombuffer(check.actions, "<f4").reshape(episode_length, -1)
    cameras = check.cameras if check.renders_every_step else ()
    steps: list[Step] = []
    for action in actions[:REPLAYED_STEPS]:
        steps += env.run(action[None].copy(), cameras)
        if steps[-1].success or steps[-1].failure:
            break

    succeeded = bool(steps[-1].success)
    is_outcome_known = succeeded or episode_length <= REPLAYED_STEPS
    return Replay(
        start=summarize_reset(first_step),
        rewards=[float(step.reward) for step in steps],
        success=succeeded if is_outcome_known else None,
        misread_cameras=misread_cameras,
        has_overlooked_instruction=has_overlooked_instruction,
    )
