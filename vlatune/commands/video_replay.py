"""A stored episode played again for the camera. This runs in a worker."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlatune.data.video import write_video
from vlatune.envs.base import Environment, Episode, Step, checked_copy
from vlatune.errors import InputError
from vlatune.spec import Array

USUAL_RATE_HZ = 20.0  # where the environment states none


class ReplayJob(NamedTuple):
    episode: Episode
    actions: bytes  # float32 [steps, A]
    rewards: bytes  # float64 [steps]
    success: bool
    cameras: tuple[str, ...]
    path: Path

    def __str__(self) -> str:
        return f"The video {self.path.name}"


def render_video(env: Environment, take: ReplayJob) -> None:
    write_video(take.path, _frames(env, take), env.spec.rate_hz or USUAL_RATE_HZ)


def _frames(env: Environment, take: ReplayJob) -> Iterator[Array]:
    rewards = np.frombuffer(take.rewards, "<f8")
    actions = np.frombuffer(take.actions, "<f4").reshape(len(rewards), -1).copy()

    def seen(step: Step) -> Array:
        return side_by_side(list(checked_copy(step, env.spec, take.cameras).images.values()))

    yield seen(env.reset(take.episode, take.cameras))
    for count, (action, reward) in enumerate(zip(actions, rewards, strict=True), start=1):
        step, success = env.step(action, take.cameras), take.success and count == len(actions)
        if not np.isclose(step.reward, reward) or bool(step.success) != success:
            raise InputError(
                f"{take} would not show what was measured: at step {count} the reward and success "
                f"are {step.reward:g} and {step.success}, and were {reward:g} and {success}. "
                "The simulator does not repeat itself."
            )
        yield seen(step)


def side_by_side(images: list[Array]) -> Array:
    height = max(len(image) for image in images)
    return np.hstack(
        [np.pad(image, ((0, height - len(image)), (0, 0), (0, 0))) for image in images]
    )
