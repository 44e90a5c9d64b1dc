"""A control loop's side of `vlatune serve`: the sweep's scheduler, on the real clock."""

import copy
import dataclasses
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from vlatune.control.candidates import Score
from vlatune.control.requests import request_for
from vlatune.control.scheduler import ChoosePhase, Hooks, Scheduler
from vlatune.control.setting import Setting
from vlatune.errors import InputError, RunError
from vlatune.spec import Array, Observation
from vlatune.wire import codecs, openpi
from vlatune.wire.connections import Websocket


class Client:
    """Call `step` at each tick. The setting is the server's.

    A chunk takes over exactly the setting's delay after its observation, as it did when it was
    measured. If it is late, the old chunk runs on, then the robot holds still, and after
    `timeout_s` there is an error.
    """

    def __init__(
        self,
        address: str = "ws://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        rate_hz: float | None = None,
        timeout_s: float | None = None,
        score: Score | None = None,
        choose_phase: ChoosePhase | None = None,
    ) -> None:
        self._address, self._api_key, self._hooks = address, api_key, Hooks(score, choose_phase)
        self._link = Websocket(address, api_key)
        self._sender = ThreadPoolExecutor(1, "vlatune-client")
        try:
            self._adopt(self._link.metadata.get(openpi.OURS), rate_hz, timeout_s)
        except BaseException:
            self.close()
            raise
        self._reply: Future[dict[Any, Any]] | None = None
        self._fault: str | None = None
        self._episode = -1
        self.late_ticks = 0  # on which a chunk was due and had not come
        self.starved_ticks = 0  # on which there was nothing to do but hold still
        self.reset()

    def reset(self, episode: int | None = None, *, task: str = "default", seed: int = 0) -> None:
        """Forget the plan, and begin an episode. Its noise is that of the sweep's same episode."""
        if self._fault or self._reply:  # that reply would answer the next request
            self._reconnect()
        self._episode = self._episode + 1 if episode is None else episode
        identity = seed, task, self._episode
        self._scheduler = Scheduler(self.setting, self.spec, identity, self._hooks)
        self._last_tick: float | None = None
        self._past = deque[Observation](maxlen=self.spec.history)

    def step(self, obs: Observation, phase: str | None = None) -> Array:
        """The action [A] for this tick. `obs` has one row; `phase` applies at the next replan."""
        if self._fault:
            raise RunError(f"{self._fault} Stop the robot, and call reset() before going on.")
        if not isinstance(obs, Observation) or len(obs) != 1:
            raise InputError("step takes a vlatune.Observation of one row: pass state[None].")
        scheduler = self._scheduler
        try:
            pause = time.monotonic() - (self._last_tick or np.inf)
            if pause > self._period_s + self.timeout_s:
                raise RunError(f"step was last called {pause:.1f} s ago, so the plan is stale.")
            if scheduler.is_waiting:
                self._collect()
            if scheduler.is_due:
                self._ask(obs, phase)
                self._collect()
        except RunError as error:
            self._fault = str(error)
            return self.step(obs)
        except BaseException as error:  # the user's own function, or Ctrl-C, in mid-replan
            self._fault = f"An earlier step raised {type(error).__name__}."
            raise
        if self.spec.history:  # the first stands in for those before it
            self._past.extend([copy.deepcopy(obs)] * (1 if self._past else self.spec.history))
        self.starved_ticks += not scheduler.queued
        self._last_tick = time.monotonic()
        return scheduler.take(1)[0].copy()

    def close(self) -> None:
        self._link.close()
        self._sender.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _adopt(self, about: Any, rate_hz: float | None, timeout_s: float | None) -> None:
        if not about or about["version"] != openpi.VERSION:
            raise InputError(f"{self._address} is not a server of this vlatune's protocol.")
        self._about = about
        self.spec, self.setting = (
            openpi.read_spec(about["spec"]),
            Setting.from_stored(about["setting"]),
        )
        # Importing whatever a server names would let it run code here.
        for argument, name, given in zip(
            Hooks._fields, Hooks.names(self.setting), self._hooks, strict=True
        ):
            if name and not given:
                raise InputError(f"The server's setting uses {name!a}. Pass it as {argument}=.")
        if any(value is not None and not value > 0 for value in (rate_hz, timeout_s)):
            raise InputError("rate_hz and timeout_s must be above 0.")
        self._period_s = 1 / (rate_hz or self.spec.rate_hz or np.inf)
        self.timeout_s = timeout_s or max(1.0, 4 * (about["latency_ms"] or 0) / 1000)

    def _reconnect(self) -> None:
        self._link.close()
        self._link = Websocket(self._address, self._api_key)
        about = self._link.metadata.get(openpi.OURS, {})
        if any(about.get(key) != self._about[key] for key in ("checkpoint", "setting", "spec")):
            self._fault = f"{self._address} now serves something else. Make a new Client."
            raise RunError(self._fault)
        self._fault = self._reply = None

    def _ask(self, obs: Observation, phase: str | None) -> None:
        scheduler, now = self._scheduler, time.monotonic()
        if self._past:
            obs = dataclasses.replace(obs, past=list(self._past))
        request = request_for(obs, [scheduler.replan(obs.state[0], phase)])
        packed = codecs.pack(openpi.write_request(request))  # now: the caller may reuse its frames
        delay_s = scheduler.delay * self._period_s
        self._due_step, self._due_time = scheduler.step + scheduler.delay, now + delay_s
        self._reply = self._sender.submit(self._link.ask, packed, delay_s + self.timeout_s)

    def _collect(self) -> None:
        scheduler = self._scheduler
        if scheduler.step < self._due_step or self._reply is None:
            return
        can_go_on = scheduler.delay and (scheduler.queued or self.spec.action_kind)
        # A loop that runs ahead of the clock, as a simulator does, waits for the chunk to be due.
        last_moment = self._due_time + self.timeout_s
        try:
            wait_s = (self._due_time if can_go_on else last_moment) - time.monotonic()
            candidates = self._reply.result(max(wait_s, 0))["actions"][0]
        except TimeoutError:
            if time.monotonic() >= last_moment or not can_go_on:
                raise RunError(f"The next chunk is over {self.timeout_s:g} s late.") from None
            self.late_ticks += 1
            return
        shape = (self.setting.K, self.spec.horizon, self.spec.action_dim)
        if candidates.shape != shape or not np.isfinite(candidates).all():
            raise RunError("The server sent actions that are NaN or of the wrong shape.")
        self._reply = None
        scheduler.receive(candidates)
