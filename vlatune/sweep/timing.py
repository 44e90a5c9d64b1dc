"""A run's latencies and measured delays. They are kept only while they hold on this machine."""

import dataclasses
import functools
import json
import logging
import statistics
import time
from collections.abc import Sequence

import numpy as np

from vlatune.backends import latency
from vlatune.backends.base import Backend
from vlatune.backends.energy import joules_per_call
from vlatune.backends.latency import Timings, delay_in_steps, meets_delay, time_calls
from vlatune.control.knobs import MAX_DELAY
from vlatune.control.requests import InferenceRequest, dummy_request
from vlatune.control.setting import BatchKey, Setting
from vlatune.errors import InputError
from vlatune.runs.metadata import LatencyStats, RunMetadata
from vlatune.runs.store import Store
from vlatune.spec import Observation

MAX_CHANGE = 1.5  # the factor by which a stored timing, or a stored delay, may be out
SPOT_CALLS = 9
SPOT_SECONDS = 0.5

log = logging.getLogger("vlatune")


class LatencyMeter:
    """For one command. The workers must be idle while it measures."""

    def __init__(self, store: Store, policy: Backend, obs: Observation) -> None:
        self._store = store
        self._facts = RunMetadata(store)
        self._policy = policy
        self._obs = obs
        self._hardware = policy.hardware_name()
        self._engine = policy.engine_name()
        self._checked: set[BatchKey] = set()

    def measure(self, cells: Sequence[Setting]) -> None:
        """If any timing is lacking or in doubt, all are taken again, the run's other cells' too.

        A report compares every cell in the run, so their costs must come from one measurement.
        """
        earlier = self._store.extent()[0] if self._store.has_episodes() else []
        calls = list(
            dict.fromkeys(one.call for cell in (*cells, *earlier) for one in cell.phase_settings)
        )
        if self._checked.issuperset(calls):
            return
        self._checked.update(calls)
        is_sound = all(map(self._is_sound, calls))
        if is_sound and self._still_holds(min(calls, key=lambda call: call.solver_config.nfe)):
            return
        timings = time_calls(self._ask, self._policy.spec, self._obs, calls)
        if timings.disturbance and is_sound:
            return  # the stored ones are from a quieter time
        self._keep(timings)
        if timings.disturbance:
            log.warning(
                "The latencies may be overstated: %s. The next command in this folder times them "
                "again.",
                timings.disturbance,
            )
        if (count := len(timings.ms[calls[0]])) < latency.MIN_CALLS_FOR_P95:
            log.info(
                "  there was time for only %d calls of each kind, so a measured delay allows for "
                "the slowest plus %.0f%%",
                count,
                latency.FEW_CALLS_MARGIN * 100,
            )

    def timings_ms(self, cell: Setting) -> Sequence[float]:
        """Of its slowest call."""
        ms = {
            phase_setting.call: self._facts.call(phase_setting.call).ms
            for phase_setting in cell.phase_settings
        }
        return Timings(ms).of_slowest(cell)

    def delay(self, cell: Setting, may_be_zero: bool) -> int:
        """Its own. With `may_be_zero`, a call that fits in one step has none.

        An earlier command's stands unless it is clearly wrong, so that a resumed run has the same
        cells.
        """
        rate_hz = self._policy.spec.rate_hz or 0
        timings = self.timings_ms(cell)
        steps = delay_in_steps(timings, rate_hz)
        if steps > MAX_DELAY:
            raise InputError(
                f"A call at N={cell.N} takes {steps:,} control steps on {self._hardware}, over the "
                f"limit of {MAX_DELAY:,} for a delay. Run this on the machine that will serve the "
                "policy, or give that machine's --delay."
            )
        needed = 0 if may_be_zero and steps == 1 else steps
        key = json.dumps(dataclasses.replace(cell, delay=0).stored())
        name = f"delay {json.dumps([self._hardware, self._engine, may_be_zero])} {key}"
        kept = self._store.fact(name)
        if kept is None and not may_be_zero:
            kept = self._store.fact(f"delay {key}")  # version 0.1.0 named no hardware
        if kept is not None:
            is_in_doubt = any(
                self._facts.call(phase_setting.call).disturbance
                for phase_setting in cell.phase_settings
            )
            is_long_enough = is_in_doubt or meets_delay(kept, rate_hz, timings, waiting=1.0)
            longest = delay_in_steps([ms * MAX_CHANGE for ms in timings], rate_hz)
            if is_long_enough and kept <= longest:
                needed = kept
            else:
                log.warning(
                    "The delay at s=%d N=%d was measured as %d steps and is now %d, so that cell "
                    "starts afresh.",
                    *(cell.s, cell.N, kept, needed),
                )
        self._store.put_fact(name, needed)
        return needed

    def _is_sound(self, call: BatchKey) -> bool:
        timed = self._facts.call(call)
        is_from_here = (timed.hardware, timed.engine) == (self._hardware, self._engine)
        return bool(timed.ms) and is_from_here and not timed.disturbance

    def _still_holds(self, call: BatchKey) -> bool:
        """A few calls show a load that slowed a whole measurement evenly, and has since gone."""
        request = dummy_request(call, self._obs.take(np.arange(1)), self._policy.spec)
        ms: list[float] = []
        while len(ms) < SPOT_CALLS and sum(ms) < SPOT_SECONDS * 1000:
            start = time.perf_counter()
            self._ask(request)
            ms.append((time.perf_counter() - start) * 1000)
        ratio = statistics.median(ms) / statistics.median(self._facts.call(call).ms)
        return 1 / MAX_CHANGE < ratio < MAX_CHANGE

    def _keep(self, timings: Timings) -> None:
        policy = self._policy
        first = None
        if policy.is_streaming:
            first = time_calls(self._ask_for_one, policy.spec, self._obs, list(timings.ms))
        for call, ms in timings.ms.items():
            request = dummy_request(call, self._obs.take(np.arange(1)), policy.spec)
            timed = LatencyStats(
                ms=ms,
                nfe=policy.evaluations(call.solver_config),
                first_action_ms=statistics.fmean(first.ms[call]) if first else None,
                joules=joules_per_call(functools.partial(self._ask, request), policy.device),
                engine=self._engine,
                hardware=self._hardware,
                disturbance=timings.disturbance,
            )
            self._facts.put_call(call, timed)

    def _ask(self, request: InferenceRequest) -> None:
        self._policy.draw_chunks(
            request.obs, [request.solver_config], request.noise, request.rtc_target
        )

    def _ask_for_one(self, request: InferenceRequest) -> None:
        next(self._policy.stream(request.obs, request.solver_config.N, noise=request.noise[:, 0]))
