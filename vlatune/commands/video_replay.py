"""Render a video of a stored episode by replaying its actions. This runs in a worker."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlatune.arrays import Array
from vlatune.data.video import write_video
from vlatune.envs.base import Environment, Episode, Step, checked_copy
from vlatune.errors import InputError

DEFAULT_RATE_HZ = 20.0  # the frame rate for an environment that states no control rate


class ReplayJob(NamedTuple):
    """A stored episode, the cameras to render it with, and the video file to write."""

    episode: Episode
    actions: bytes  # float32 [steps, action dimensions]
    rewards: bytes  # float64 [steps]
    success: bool
    cameras: tuple[str, ...]
    path: Path

    def __str__(self) -> str:
        return f"The video {self.path.name}"


def render_video(env: Environment, job: ReplayJob) -> None:
    """Write the job's video, with one frame per control step."""
    write_video(job.path, _replay_frames(env, job), env.spec.rate_hz or DEFAULT_RATE_HZ)


def _replay_frames(env: Environment, job: ReplayJob) -> Iterator[Array]:
    """Yield a frame for the reset and for each step. Raise if a step differs from the record."""
    rewards = np.frombuffer(job.rewards, "<f8")
    actions = np.frombuffer(job.actions, "<f4").reshape(len(rewards), -1).copy()

    def frame_of(step: Step) -> Array:
        images = checked_copy(step, env.spec, job.cameras).images
        return side_by_side(list(images.values()))

    yield frame_of(env.reset(job.episode, job.cameras))
    for number, (action, stored_reward) in enumerate(zip(actions, rewards, strict=True), start=1):
        step = env.step(action, job.cameras)
        stored_success = job.success and number == len(actions)  # a success ends an episode
        if not np.isclose(step.reward, stored_reward) or bool(step.success) != stored_success:
            raise InputError(
                f"{job} would not show what was measured: at step {number} the reward and success "
                f"are {step.reward:g} and {step.success}, and were {stored_reward:g} and "
                f"{stored_success}. The simulator does not repeat itself."
            )
        yield frame_of(step)


def side_by_side(images: list[Array]) -> Array:
    """Join images [height, width, 3] from left to right, padding shorter ones at the bottom."""
    height = max(len(image) for image in images)
    padded = [np.pad(image, ((0, height - len(image)), (0, 0), (0, 0))) for image in images]
    return np.hstack(padded)
