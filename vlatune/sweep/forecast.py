"""How long a sweep will take, from a few timed steps and calls."""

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
    probe: CalibrationSet,
    episode: Episode,
    counts: Mapping[Setting, int],
) -> float:
    """Seconds for `counts` episodes of each cell, if they last as long as the probe's did."""
    cameras = tuple(dict.fromkeys(setup.cameras.values()))
    trial = TimingJob(episode, tuple(probe.actions[0, 0].tolist()), cameras)
    ((_, pace),) = runner.pool.map(time_simulator, [trial])
    workers = min(len(runner.pool.slots), sum(counts.values()))
    in_flight, chunk_s = runner.lanes * max(workers // executor.policy_copies, 1), {}
    for call in dict.fromkeys(cell.phase_settings[0].call for cell in counts):
        rows = min(observations_per_batch(executor.batcher.size, call.K), in_flight)
        obs = probe.obs.take(np.arange(rows) % len(probe.obs))
        request, started = dummy_request(call, obs, setup.policy.spec), time.perf_counter()
        executor.batcher.answer([request])
        chunk_s[call] = (time.perf_counter() - started) / rows
    steps, replans, seconds = (
        probe.effort.tolist()
    )  # a step among contacts costs more than the first
    pace = pace._replace(step_s=max((seconds - replans * pace.render_s) / steps, pace.step_s))
    simulating, computing = costs(counts, steps, pace, chunk_s)
    return simulating / min(workers, executor.cores) + computing / min(
        workers, executor.policy_copies
    )


def costs(
    counts: Mapping[Setting, int], steps: float, pace: EnvTiming, chunk_s: Mapping[BatchKey, float]
) -> tuple[float, float]:
    """The seconds of simulating and of computing chunks, each done one at a time."""
    simulating = computing = 0.0
    for cell, count in counts.items():
        replans = steps / cell.s
        simulating += count * (pace.reset_s + steps * pace.step_s + replans * pace.render_s)
        computing += count * replans * chunk_s[cell.phase_settings[0].call]
    return simulating, computing


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    unit, size = ("hours", 3600) if seconds >= 7200 else ("minutes", 60)
    return f"about {max(round(seconds / size), 2):,} {unit}"
