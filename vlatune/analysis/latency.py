"""The time of one warm call at batch 1, from a raw observation to actions on the host."""

import time
from collections.abc import Sequence

import numpy as np

from vlatune.backends.base import Backend
from vlatune.flow.solvers import Depth
from vlatune.spec import Observation

MIN_CALLS, MAX_CALLS = 3, 100
SECONDS_A_DEPTH = 0.1


def time_calls(
    policy: Backend, obs: Observation, depths: Sequence[Depth]
) -> dict[Depth, list[float]]:
    """Milliseconds of each timed call. The depths take turns, so that drift touches all alike."""
    singles = [obs.take(np.array([row])) for row in range(len(obs))]
    noise = np.random.default_rng(0).standard_normal((1, *policy.spec.noise_shape), np.float32)
    for depth in depths:
        policy.sample(singles[0], *depth, noise=noise)
    timings: dict[Depth, list[float]] = {depth: [] for depth in depths}
    deadline = time.perf_counter() + SECONDS_A_DEPTH * len(depths)
    for call in range(MAX_CALLS):
        if call >= MIN_CALLS and time.perf_counter() > deadline:
            break
        for depth in depths:
            start = time.perf_counter()
            policy.sample(singles[call % len(singles)], *depth, noise=noise)
            timings[depth].append((time.perf_counter() - start) * 1000)
    return timings
