"""The Franka Hand. A command or a reading takes longer than a tick, so each has a thread."""

import contextlib
import threading
import time
from typing import Any

import numpy as np

from vlatune.errors import RunError

WIDTH, SPEED, FORCE = 0.08, 0.05, 20.0  # m, m/s, N
STALE_S = 2.0
READ_TRIES = 3  # in a row that must fail before the hand counts as failed
RETRY_S = 0.02


class FrankaGripper:
    def __init__(self, gripper: Any) -> None:
        """`gripper` is franky's."""
        self._gripper, self._has_failed = gripper, False
        self._is_moving = False
        self._wants_closed: bool | None = None
        self._changed = threading.Event()
        self._was_read = threading.Event()
        self._read()
        for job in (self._watch, self._obey):
            threading.Thread(target=job, daemon=True).start()

    @property
    def closure(self) -> float:
        """0 open, 1 closed; or NaN, which a watchdog sees, from a failure until `recover`."""
        if time.monotonic() > self._read_at + STALE_S:
            self._has_failed = True
        return np.nan if self._has_failed else self._closure

    def grip(self, closure: float) -> None:
        if (is_closed := bool(closure > 0.5)) != self._wants_closed:
            self._wants_closed = is_closed
            self._changed.set()

    def halt(self) -> None:
        """End a motion that is under way. A finished grasp keeps its hold."""
        self._wants_closed = None
        if self._is_moving:
            threading.Thread(target=self._stop, daemon=True).start()

    def recover(self) -> None:
        self._wants_closed = None
        if np.isnan(self.closure):
            self._was_read.clear()
            if not self._was_read.wait(STALE_S):
                raise RunError("The gripper does not answer. Check its cable, and that it is on.")
            self._has_failed = False

    def _read(self) -> None:
        self._closure = min(max(1 - self._gripper.width / WIDTH, 0), 1)
        self._read_at = time.monotonic()
        self._was_read.set()

    def _stop(self) -> None:
        with contextlib.suppress(Exception):
            self._gripper.stop()

    def _watch(self) -> None:
        failures = 0
        while True:
            try:
                self._read()
                failures = 0
            except Exception:  # franky's errors have no common base
                failures += 1
                if failures >= READ_TRIES:
                    self._has_failed = True
                time.sleep(RETRY_S)

    def _obey(self) -> None:
        """One command at a time, then the newest. franky's async calls wait for the one before."""
        while self._changed.wait():
            self._changed.clear()
            self._is_moving = True
            try:
                if self._wants_closed:
                    self._gripper.grasp(0.0, SPEED, FORCE, WIDTH, WIDTH)
                elif self._wants_closed is not None:
                    self._gripper.move(WIDTH, SPEED)
            except Exception:
                if self._wants_closed is not None:  # or it was halted
                    self._has_failed = True
            self._is_moving = False
