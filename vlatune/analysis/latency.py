"""The time of one warm call at batch 1, from a raw observation to actions on the host."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from vlatune.backends.base import Backend
from vlatune.backends.batching import sample_together
from vlatune.control.requests import Request, trial_request
from vlatune.control.setting import Call, Setting
from vlatune.errors import InputError
from vlatune.spec import Observation, PolicySpec

MIN_CALLS, MAX_CALLS = 3, 100
SECONDS_EACH = 0.1


def time_calls(
    ask: Callable[[Request], object],
    policy: PolicySpec,
    obs: Observation,
    calls: Sequence[Call],
) -> dict[Call, list[float]]:
    """Milliseconds of each timed call. The kinds take turns, so that drift touches all alike."""
    singles = [obs.take(np.array([row])) for row in range(len(obs))]
    requests = {call: trial_request(call, singles[0], policy) for call in calls}
    for request in requests.values():
        ask(request)
    timings: dict[Call, list[float]] = {call: [] for call in calls}
    deadline = time.perf_counter() + SECONDS_EACH * len(calls)
    for turn in range(MAX_CALLS):
        if turn >= MIN_CALLS and time.perf_counter() > deadline:
            break
        for call, request in requests.items():
            request = request._replace(obs=singles[turn % len(singles)])
            start = time.perf_counter()
            ask(request)
            timings[call].append((time.perf_counter() - start) * 1000)
    return timings


def time_served(policy: Backend, obs: Observation, setting: Setting) -> list[float]:
    """The milliseconds of the setting's slowest call."""
    calls = list(dict.fromkeys(stage.call for stage in setting.stages))
    timings = time_calls(
        lambda request: sample_together(policy, [request]), policy.spec, obs, calls
    )
    return max(timings.values(), key=np.median)


def steps_of_delay(timings_ms: Sequence[float], rate_hz: float) -> int:
    """The whole control steps within which 19 calls in 20 finish."""
    return math.ceil(np.percentile(timings_ms, 95) / 1000 * rate_hz)


def require_delay(
    setting: Setting, rate_hz: float | None, timings_ms: Sequence[float], waiting: float = 1.0
) -> None:
    """With no delay the robot waits for each chunk, which is harmless for `waiting` of a step."""
    if rate_hz is None:
        if setting.delay:
            raise InputError("A delay counts control steps, so give the client's rate with --rate.")
    elif (slow_ms := np.percentile(timings_ms, 95)) / 1000 * rate_hz > (setting.delay or waiting):
        raise InputError(
            f"This machine cannot keep a delay of {setting.delay} steps at {rate_hz:g} Hz: a call "
            f"takes up to {slow_ms:.0f} ms, which needs {steps_of_delay(timings_ms, rate_hz)}. "
            "Tune here with --delay measured, and --join wait if the client is openpi's or "
            "GR00T's; or check the rate."
        )
