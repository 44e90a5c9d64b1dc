"""The time of one warm call at batch 1, from a raw observation to actions on the host."""

import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlatune.backends.base import Backend
from vlatune.backends.batching import sample_batch
from vlatune.control.requests import InferenceRequest, dummy_request
from vlatune.control.setting import BatchKey, Setting
from vlatune.errors import InputError
from vlatune.machine import cpu_wait_seconds
from vlatune.spec import Observation, PolicySpec

MIN_CALLS = 3
ENOUGH_CALLS = 60
MAX_CALLS = 100
MIN_SECONDS = 0.1  # for each kind of call, unless MAX_CALLS come first
MAX_SECONDS = 6.0  # likewise, unless MIN_CALLS take longer
MIN_CALLS_FOR_P95 = 19  # on average, the slowest of so many covers 95% of later calls
FEW_CALLS_MARGIN = 0.25  # added to the slowest of fewer

ATTEMPTS = 3
SECONDS_FOR_A_THIRD_ATTEMPT = 30.0  # if the first two took longer, there is none
MAX_WAITING_SHARE = 0.1  # of the time, spent waiting for a core
MAX_DRIFT = 1.3  # between the two halves of a measurement
MAX_INVERSION = 1.1  # by which a call may be slower than one that does more work

CLIENT_TOLERANCE = 0.1  # two quiet measurements of one policy can differ by this share
RARE = 0.1  # a count of late calls that is less likely than this is not put down to chance

log = logging.getLogger("vlatune")


class Timings(NamedTuple):
    ms: Mapping[BatchKey, Sequence[float]]  # of each timed call
    disturbance: str | None = None  # why they are not to be trusted

    def of_slowest(self, setting: Setting) -> Sequence[float]:
        return max(
            (self.ms[phase_setting.call] for phase_setting in setting.phase_settings), key=p95_ms
        )


def time_calls(
    ask: Callable[[InferenceRequest], object],
    policy: PolicySpec,
    obs: Observation,
    calls: Sequence[BatchKey],
) -> Timings:
    """A disturbed measurement is repeated. If all of them are, the fastest is given."""
    singles = [obs.take(np.array([row])) for row in range(len(obs))]
    requests = [dummy_request(call, singles[0], policy) for call in calls]
    for request in requests:
        ask(request)
    attempts: list[Timings] = []
    started = time.perf_counter()
    while len(attempts) < ATTEMPTS:
        if len(attempts) == 2 and time.perf_counter() - started > SECONDS_FOR_A_THIRD_ATTEMPT:
            break
        attempts.append(timings := _time_in_turns(ask, requests, singles))
        if timings.disturbance is None:
            return timings
    return min(attempts, key=lambda one: sum(map(statistics.fmean, one.ms.values())))


def time_setting(policy: Backend, obs: Observation, setting: Setting) -> Sequence[float]:
    """The milliseconds of the setting's slowest call."""
    calls = list(dict.fromkeys(phase_setting.call for phase_setting in setting.phase_settings))
    timings = time_calls(lambda request: sample_batch(policy, [request]), policy.spec, obs, calls)
    if timings.disturbance:
        log.warning("The latency may be overstated: %s.", timings.disturbance)
    return timings.of_slowest(setting)


def p95_ms(timings_ms: Sequence[float]) -> float:
    """The time within which 19 later calls in 20 can be expected to finish.

    A later call is equally likely to fall in each of the n + 1 gaps that n timings leave.
    """
    ordered = sorted(timings_ms)
    if len(ordered) < MIN_CALLS_FOR_P95:
        return ordered[-1] * (1 + FEW_CALLS_MARGIN)
    return ordered[math.ceil(19 * (len(ordered) + 1) / 20) - 1]


def delay_in_steps(timings_ms: Sequence[float], rate_hz: float) -> int:
    """The whole control steps within which 19 calls in 20 finish."""
    return math.ceil(p95_ms(timings_ms) / 1000 * rate_hz)


def meets_delay(
    delay: int, rate_hz: float, timings_ms: Sequence[float], waiting: float | None = None
) -> bool:
    """False once it is clear that over 1 call in 20 is late.

    This is more lenient than `delay_in_steps`, so that a second measurement does not overturn the
    first by chance. With no delay a client waits for each chunk, which is harmless for one step.
    An arm can wait only for `waiting` of a step, and tolerates nothing beyond its delay.
    """
    steps = (delay or waiting) if waiting else (delay or 1) * (1 + CLIENT_TOLERANCE)
    count = len(timings_ms)
    late = sum(ms / 1000 * rate_hz > steps for ms in timings_ms)
    chance = sum(
        math.comb(count, k) * 0.05**k * 0.95 ** (count - k) for k in range(late, count + 1)
    )
    return chance > RARE


def require_delay(
    setting: Setting,
    rate_hz: float | None,
    timings_ms: Sequence[float],
    waiting: float | None = None,
) -> None:
    """`waiting` is as for `meets_delay`."""
    if rate_hz is None:
        if setting.delay:
            raise InputError("A delay counts control steps, so give the client's rate with --rate.")
    elif not meets_delay(setting.delay, rate_hz, timings_ms, waiting):
        how = "with --delay measured" if waiting else "without --delay, which measures it"
        raise InputError(
            f"This machine cannot keep a delay of {setting.delay} steps at {rate_hz:g} Hz: a call "
            f"takes up to {p95_ms(timings_ms):.0f} ms, which needs "
            f"{delay_in_steps(timings_ms, rate_hz)}. Tune here {how}; or check the rate."
        )


def _time_in_turns(
    ask: Callable[[InferenceRequest], object],
    requests: Sequence[InferenceRequest],
    singles: Sequence[Observation],
) -> Timings:
    """The kinds of call take turns, so that drift touches all alike."""
    ms: dict[BatchKey, list[float]] = {request.call: [] for request in requests}
    waited = cpu_wait_seconds()
    started = time.perf_counter()
    for turn in range(MAX_CALLS):
        seconds_allowed = MAX_SECONDS if turn < ENOUGH_CALLS else MIN_SECONDS
        if turn >= MIN_CALLS and time.perf_counter() - started > seconds_allowed * len(requests):
            break
        for request in requests:
            request = request._replace(obs=singles[turn % len(singles)])
            start = time.perf_counter()
            ask(request)
            ms[request.call].append((time.perf_counter() - start) * 1000)
    waiting_share = (cpu_wait_seconds() - waited) / (time.perf_counter() - started)
    return Timings(ms, _disturbance(ms, waiting_share))


def _disturbance(ms: Mapping[BatchKey, Sequence[float]], waiting_share: float) -> str | None:
    if waiting_share > MAX_WAITING_SHARE:
        return (
            f"the machine is busy, and the policy waited for a core {waiting_share:.0%} of the time"
        )
    for shallow, deep in itertools.permutations(ms, 2):
        is_shallower = (
            shallow.solver_config.nfe < deep.solver_config.nfe and shallow[1:] == deep[1:]
        )
        ratio = statistics.fmean(ms[shallow]) / statistics.fmean(ms[deep])
        if (
            is_shallower
            and shallow.solver_config.solver == deep.solver_config.solver
            and ratio > MAX_INVERSION
        ):
            return f"N={shallow.solver_config.N} took longer than N={deep.solver_config.N}"
    for timings in ms.values():
        faster, slower = sorted(half.mean() for half in np.array_split(timings, 2))
        if slower > faster * MAX_DRIFT:
            return f"the time of a call drifted between {faster:.3g} and {slower:.3g} ms"
    return None
