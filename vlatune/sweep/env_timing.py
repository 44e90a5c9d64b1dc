"""Time a simulator's reset, step and rendering in a worker, for the estimate in `forecast`."""

import time
from typing import NamedTuple

import numpy as np

from vlatune.envs.base import Environment, Episode

TIMED_STEPS = 4


class TimingJob(NamedTuple):
    """The episode to time, the action to repeat in it, and the cameras to render."""

    episode: Episode
    action: tuple[float, ...]
    cameras: tuple[str, ...]

    def __str__(self) -> str:
        return f"The timing of {self.episode.task}"


class EnvTiming(NamedTuple):
    """The seconds that a simulator takes for each of its operations."""

    reset_s: float
    step_s: float  # without rendering
    render_s: float  # added to a step that renders all the cameras


def time_simulator(env: Environment, job: TimingJob) -> EnvTiming:
    """Time one reset, one step that renders, and a few steps that do not."""
    action = np.array(job.action, np.float32)
    env.reset(job.episode, job.cameras)  # not timed, because the first reset also loads the task
    timestamps = [time.perf_counter()]
    env.reset(job.episode, job.cameras)
    timestamps.append(time.perf_counter())
    for index in range(TIMED_STEPS):
        step = env.step(action, job.cameras if index == 0 else ())
        timestamps.append(time.perf_counter())
        if step.success or step.failure:
            break
    reset_s, rendered_step_s, *unrendered_steps_s = np.diff(timestamps).tolist()
    step_s = float(np.median(unrendered_steps_s or rendered_step_s))
    render_s = max(rendered_step_s - step_s, 0.0) if job.cameras else 0.0
    return EnvTiming(reset_s, step_s, render_s)
