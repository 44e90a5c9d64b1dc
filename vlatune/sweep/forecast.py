"""Estimate how long a sweep will take, from a few timed simulator steps and policy calls.

A cell is one setting (a value for each knob) in a grid. It replans (asks for a new chunk) every s
steps. A `BatchKey` is one kind of policy call: its N, solver, sample count and guidance. The
calibration set is a few observations that the run stored from its first episodes, with those
episodes' mean cost.
"""

import time
from collections.abc import Mapping

import numpy as np

from vlatune.control.requests import dummy_request, observations_per_batch
from vlatune.control.setting import BatchKey, Setting
from vlatune.envs.base import Episode
from vlatune.sweep.env_timing import EnvTiming, TimingJob, time_simulator
from vlatune.sweep.probe import CalibrationSet
from vlatune.sweep.setup import EvalSetup
from vlatune.workers.executor import Executor
from vlatune.workers.runner import EpisodeRunner


def forecast(
    setup: EvalSetup,
    executor: Executor,
    runner: EpisodeRunner,
    calibration: CalibrationSet,
    episode: Episode,
    counts: Mapping[Setting, int],
) -> float:
    """Return the expected seconds to run `counts[cell]` episodes of each cell.

    The simulator is timed on `episode`. Episodes are assumed to last as long as those from which
    the calibration set was collected.
    """
    cameras = tuple(dict.fromkeys(setup.cameras.values()))
    action = tuple(calibration.actions[0, 0].tolist())
    [(_, env_timing)] = runner.pool.map(time_simulator, [TimingJob(episode, action, cameras)])

    workers = min(len(runner.pool.slots), sum(counts.values()))
    episodes_per_policy_copy = runner.lanes * max(workers // executor.policy_copies, 1)
    seconds_per_chunk = {}
    for batch_key in dict.fromkeys(cell.phase_settings[0].batch_key for cell in counts):
        max_batch_size = observations_per_batch(executor.batcher.size, batch_key.K)
        batch_size = min(max_batch_size, episodes_per_policy_copy)
        obs = calibration.obs.take(np.arange(batch_size) % len(calibration.obs))
        request = dummy_request(batch_key, obs, setup.policy.spec)
        started = time.perf_counter()
        executor.batcher.answer([request])
        seconds_per_chunk[batch_key] = (time.perf_counter() - started) / batch_size

    # Steps with contacts cost more than the first few that were just timed, so use the mean step
    # of the calibration episodes if that is slower.
    steps, replans, simulator_s = calibration.episode_cost.tolist()
    mean_step_s = (simulator_s - replans * env_timing.render_s) / steps
    env_timing = env_timing._replace(step_s=max(mean_step_s, env_timing.step_s))

    simulation_s, inference_s = serial_seconds(counts, steps, env_timing, seconds_per_chunk)
    parallel_simulators = min(workers, executor.cores)
    parallel_policies = min(workers, executor.policy_copies)
    return simulation_s / parallel_simulators + inference_s / parallel_policies


def serial_seconds(
    counts: Mapping[Setting, int],
    steps: float,
    env_timing: EnvTiming,
    seconds_per_chunk: Mapping[BatchKey, float],
) -> tuple[float, float]:
    """Return the total seconds of simulation and of inference, if nothing ran in parallel.

    `counts` holds each cell's number of episodes, and `steps` is the mean length of an episode.
    """
    simulation_s = 0.0
    inference_s = 0.0
    for cell, count in counts.items():
        replans = steps / cell.s
        episode_s = env_timing.reset_s + steps * env_timing.step_s + replans * env_timing.render_s
        simulation_s += count * episode_s
        inference_s += count * replans * seconds_per_chunk[cell.phase_settings[0].batch_key]
    return simulation_s, inference_s


def format_duration(seconds: float) -> str:
    """Return a rough duration in words, such as "about 30 minutes"."""
    if seconds < 60:
        return "under a minute"
    if seconds < 2 * 3600:
        minutes = max(round(seconds / 60), 2)
        return f"about {minutes} minutes"
    return f"about {round(seconds / 3600):,} hours"
