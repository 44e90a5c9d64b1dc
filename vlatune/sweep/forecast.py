"""How long a sweep will take, from a few timed steps and calls."""

import time
from collections.abc import Mapping

import numpy as np

from vlatune.control.requests import batch_rows, trial_request
from vlatune.control.setting import Call, Setting
from vlatune.envs.base import Episode
from vlatune.sweep.env_timing import Pace, Trial, time_simulator
from vlatune.sweep.probe import Probe
from vlatune.sweep.setup import Pairing
from vlatune.workers.executor import Site
from vlatune.workers.runner import Runner


def forecast(
    pairing: Pairing,
    site: Site,
    runner: Runner,
    probe: Probe,
    episode: Episode,
    counts: Mapping[Setting, int],
) -> float:
    """Seconds for `counts` episodes of each cell, if they last as long as the probe's did."""
    cameras = tuple(dict.fromkeys(pairing.cameras.values()))
    trial = Trial(episode, tuple(probe.actions[0, 0].tolist()), cameras)
    ((_, pace),) = runner.crew.each(time_simulator, [trial])
    workers = min(len(runner.crew.seats), sum(counts.values()))
    in_flight, chunk_s = runner.lanes * max(workers // site.policy_copies, 1), {}
    for call in dict.fromkeys(cell.stages[0].call for cell in counts):
        rows = min(batch_rows(site.batcher.size, call.K), in_flight)
        obs = probe.obs.take(np.arange(rows) % len(probe.obs))
        request, started = trial_request(call, obs, pairing.policy.spec), time.perf_counter()
        site.batcher.answer([request])
        chunk_s[call] = (time.perf_counter() - started) / rows
    steps, replans, seconds = (
        probe.effort.tolist()
    )  # a step among contacts costs more than the first
    pace = pace._replace(step_s=max((seconds - replans * pace.render_s) / steps, pace.step_s))
    simulating, computing = costs(counts, steps, pace, chunk_s)
    return simulating / min(workers, site.cores) + computing / min(workers, site.policy_copies)


def costs(
    counts: Mapping[Setting, int], steps: float, pace: Pace, chunk_s: Mapping[Call, float]
) -> tuple[float, float]:
    """The seconds of simulating and of computing chunks, each done one at a time."""
    simulating = computing = 0.0
    for cell, count in counts.items():
        replans = steps / cell.s
        simulating += count * (pace.reset_s + steps * pace.step_s + replans * pace.render_s)
        computing += count * replans * chunk_s[cell.stages[0].call]
    return simulating, computing


def in_words(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    unit, size = ("hours", 3600) if seconds >= 7200 else ("minutes", 60)
    return f"about {max(round(seconds / size), 2):,} {unit}"
