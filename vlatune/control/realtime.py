"""One episode's scheduler on the real clock, with the policy answering in the background."""

import copy
import dataclasses
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from vlatune.control.requests import InferenceRequest, build_request
from vlatune.control.scheduler import Scheduler
from vlatune.errors import RunError
from vlatune.spec import Array, Observation

# It must be done with the request's arrays when it returns. The answer is [1, K, H, A].
RequestFn = Callable[
    [InferenceRequest, float], Future[Array]
]  # also given the seconds that it may take


class RealTimeScheduler:
    """A chunk takes over exactly the setting's delay after its observation, as in a sweep.

    If it is late, the old chunk runs on, then the robot holds still, and after `timeout_s` there
    is a `RunError`. After any error the episode is over.
    """

    def __init__(
        self, scheduler: Scheduler, ask: RequestFn, period_s: float, timeout_s: float
    ) -> None:
        self.scheduler, self.timeout_s, self._ask, self._period_s = (
            scheduler,
            timeout_s,
            ask,
            period_s,
        )
        self._past = deque[Observation](maxlen=scheduler.policy.history)
        self._phase: str | None = None  # named for the next replan
        self.late_ticks = 0  # on which a chunk was due and had not come
        self.starved_ticks = 0  # on which there was nothing to do but hold still

    def step(self, obs: Observation, phase: str | None = None) -> Array:
        scheduler = self.scheduler
        if phase is not None:
            self._phase = phase
        if scheduler.is_waiting:
            self._collect()
        if scheduler.is_due:
            self._request(obs, self._phase)
            self._phase = None
            self._collect()
        if history := scheduler.policy.history:  # the first stands in for those before it
            self._past.extend([copy.deepcopy(obs)] * (1 if self._past else history))
        self.starved_ticks += not scheduler.queued
        return scheduler.take(1)[0].copy()

    def _request(self, obs: Observation, phase: str | None) -> None:
        scheduler, now = self.scheduler, time.monotonic()
        if self._past:
            obs = dataclasses.replace(obs, past=list(self._past))
        request = build_request(obs, [scheduler.replan(obs.state[0], phase)])
        delay_s = scheduler.delay * self._period_s
        self._due_step, self._due_time = scheduler.step + scheduler.delay, now + delay_s
        self._shape = (1, request.call.K, scheduler.policy.horizon, scheduler.policy.action_dim)
        self._reply = self._ask(request, delay_s + self.timeout_s)

    def _collect(self) -> None:
        scheduler = self.scheduler
        if scheduler.step < self._due_step:
            return
        can_go_on = scheduler.delay and (scheduler.queued or scheduler.policy.action_kind)
        # A loop that runs ahead of the clock, as a simulator does, waits for the chunk to be due.
        last_moment = self._due_time + self.timeout_s
        try:
            wait_s = (self._due_time if can_go_on else last_moment) - time.monotonic()
            candidates = self._reply.result(max(wait_s, 0))
        except TimeoutError:
            if time.monotonic() >= last_moment or not can_go_on:
                raise RunError(f"The next chunk is over {self.timeout_s:.2g} s late.") from None
            self.late_ticks += 1
            return
        if candidates.shape != self._shape or not np.isfinite(candidates).all():
            raise RunError("The policy's actions are NaN, or of the wrong shape.")
        scheduler.receive(candidates[0])
