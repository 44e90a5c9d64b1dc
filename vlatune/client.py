"""A control loop's side of `vlatune serve`: the sweep's scheduler, on the real clock."""

import dataclasses
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from typing import Any, Self

import numpy as np

from vlatune.control.candidates import Score
from vlatune.control.realtime import RealTimeScheduler
from vlatune.control.requests import InferenceRequest
from vlatune.control.scheduler import ChoosePhase, Correct, Hooks, Scheduler
from vlatune.control.setting import Setting
from vlatune.errors import InputError, RunError
from vlatune.spec import Array, Observation
from vlatune.wire import codecs, openpi
from vlatune.wire.connections import Websocket


class Client:
    """A robot's connection to `vlatune serve`. Call `step` once per control tick."""

    def __init__(
        self,
        address: str = "ws://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        rate_hz: float | None = None,
        timeout_s: float | None = None,
        gripper: Sequence[int] | None = None,
        score: Score | None = None,
        choose_phase: ChoosePhase | None = None,
        correct: Correct | None = None,
    ) -> None:
        self._address, self._api_key = address, api_key
        self._hooks = Hooks(score, choose_phase, correct)
        self._link = Websocket(address, api_key)
        self._sender = ThreadPoolExecutor(1, "vlatune-client")
        try:
            self._adopt(self._link.metadata.get(openpi.EXTENSION_KEY), rate_hz, timeout_s)
            self._adopt_gripper(gripper)
        except BaseException:
            self.close()
            raise
        self._reply: Future[Array] | None = None
        self._fault: str | None = None
        self._episode, self._is_closed = -1, False
        self.reset()

    @property
    def late_ticks(self) -> int:
        return self._realtime.late_ticks

    @property
    def starved_ticks(self) -> int:
        return self._realtime.starved_ticks

    def reset(
        self, episode: int | None = None, *, task: str = "default", seed: int | None = None
    ) -> None:
        """Forget the plan, and begin an episode. A `seed` repeats that episode of a sweep."""
        numbers = [number for number in (episode, seed) if number is not None]
        if not isinstance(task, str) or not all(
            isinstance(n, Integral) and int(n) >= 0 for n in numbers
        ):
            raise InputError(
                "reset takes whole numbers from 0 as episode and seed, and a task's name."
            )
        self._require_open()
        if self._fault or (self._reply and not self._reply.done()):
            self._reconnect()  # or the new episode would wait behind the old one's request
        self._episode = self._episode + 1 if episode is None else episode
        scheduler = Scheduler(
            self.setting, self.spec, (seed or 0, task, self._episode), self._hooks
        )
        self._realtime = RealTimeScheduler(scheduler, self._ask, self._period_s, self.timeout_s)
        self._last_tick: float | None = None
        self._deterministic = seed is not None

    def step(self, obs: Observation, phase: str | None = None) -> Array:
        """The action [A] for this tick. `obs` has one row; `phase` applies at the next replan."""
        self._require_open()
        if self._fault:
            raise RunError(f"{self._fault} Stop the robot, and call reset() before going on.")
        if not isinstance(obs, Observation) or len(obs) != 1:
            raise InputError("step takes a vlatune.Observation of one row: pass state[None].")
        try:
            pause = time.monotonic() - (self._last_tick or np.inf)
            if pause > self._period_s + self.timeout_s:
                raise RunError(f"step was last called {pause:.1f} s ago, so the plan is stale.")
            self._realtime.timeout_s = self.timeout_s
            action = self._realtime.step(obs, phase)
        except RunError as error:
            self._fault = str(error)
            return self.step(obs)
        except BaseException as error:  # the user's own function, or Ctrl-C, in mid-replan
            self._fault = f"An earlier step raised {type(error).__name__}."
            raise
        self._last_tick = time.monotonic()
        return action

    def close(self) -> None:
        self._is_closed = True
        self._link.close()
        self._sender.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise InputError("This Client is closed. Make a new one.")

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
        served_hz = self.spec.rate_hz
        if about["is_pinned"] and rate_hz and served_hz and not math.isclose(rate_hz, served_hz):
            raise InputError(
                f"The server's profile is for {served_hz:g} Hz, and rate_hz is {rate_hz:g}. Its s "
                f"and delay count ticks, so run the loop at {served_hz:g} Hz, or tune at yours."
            )
        self._period_s = 1 / (rate_hz or served_hz or np.inf)
        self.timeout_s = timeout_s or max(1.0, 4 * (about["latency_ms"] or 0) / 1000)

    def _adopt_gripper(self, gripper: Sequence[int] | None) -> None:
        if gripper is None:
            # With a delay, any late chunk makes the robot hold still.
            if self.setting.delay and self.spec.actions.might_drop_grip:
                raise InputError(
                    "While it waits for a chunk, this robot is sent zeros except for its gripper, "
                    "and nothing says which actions are the gripper's. State `gripper` in the card "
                    "or the profile, or pass Client their indices: gripper=[6], or gripper=[] if "
                    "there is none."
                )
            return
        if not isinstance(gripper, Sequence) or not all(isinstance(n, Integral) for n in gripper):
            raise InputError("gripper must be a list of action indices, as in gripper=[6].")
        if self.spec.gripper and set(gripper) != set(self.spec.gripper):
            raise InputError(
                f"The server's gripper is at {list(self.spec.gripper)}, not {list(gripper)}. "
                "Leave out gripper=."
            )
        self.spec = dataclasses.replace(self.spec, gripper=tuple(gripper))

    def _reconnect(self) -> None:
        self._link.close()
        self._link = Websocket(self._address, self._api_key)
        about = self._link.metadata.get(openpi.EXTENSION_KEY, {})
        if any(about.get(key) != self._about[key] for key in ("checkpoint", "setting", "spec")):
            self._fault = f"{self._address} now serves something else. Make a new Client."
            raise RunError(self._fault)
        self._fault = self._reply = None

    def _ask(self, request: InferenceRequest, seconds: float) -> Future[Array]:
        request = request._replace(deterministic=self._deterministic)
        link, packed = self._link, codecs.pack(openpi.write_request(request))
        self._reply = self._sender.submit(lambda: link.ask(packed, seconds)["actions"])
        return self._reply
