"""The cost of a simulator's reset, step and picture. This runs in a worker."""

import time
from typing import NamedTuple

import numpy as np

from vlatune.envs.base import Environment, Episode

STEPS = 4


class TimingJob(NamedTuple):
    episode: Episode
    action: tuple[float, ...]
    cameras: tuple[str, ...]

    def __str__(self) -> str:
        return f"The timing of {self.episode.task}"


class EnvTiming(NamedTuple):
    reset_s: float
    step_s: float
    render_s: float


def time_simulator(env: Environment, trial: TimingJob) -> EnvTiming:
    episode, action, cameras = trial.episode, np.array(trial.action, np.float32), trial.cameras
    env.reset(episode, cameras)  # loads the task
    marks = [time.perf_counter()]
    env.reset(episode, cameras)
    marks.append(time.perf_counter())
    for count in range(STEPS):
        step = env.step(action, cameras if count == 0 else ())
        marks.append(time.perf_counter())
        if step.success or step.failure:
            break
    reset_s, seeing_s, *blind = np.diff(marks).tolist()
    step_s = float(np.median(blind or seeing_s))
    return EnvTiming(reset_s, step_s, max(seeing_s - step_s, 0.0) if cameras else 0.0)
