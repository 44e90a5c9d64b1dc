"""The Franka Hand. Commands and readings outlast a control step, so each has its own thread."""

import contextlib
import threading
import time
from typing import Any

import numpy as np

from vlatune.errors import RunError

OPEN_WIDTH = 0.08  # m
SPEED = 0.05  # m/s
FORCE = 20.0  # N
STALE_S = 2.0  # the hand has failed if it gives no reading for this long
MAX_FAILED_READS = 3  # or if this many readings in a row fail
RETRY_S = 0.02


class FrankaGripper:
    """Opens and closes a `franky.Gripper`, and reads its width, without blocking the caller."""

    def __init__(self, gripper: Any) -> None:
        self._gripper = gripper
        self._has_failed = False
        self._is_moving = False
        self._wants_closed: bool | None = None  # None if no command is in force
        self._command_changed = threading.Event()
        self._was_read = threading.Event()
        self._read()
        threading.Thread(target=self._read_forever, daemon=True).start()
        threading.Thread(target=self._run_commands, daemon=True).start()

    @property
    def closure(self) -> float:
        """0 when open and 1 when closed. From a failure until `recover`, NaN trips a watchdog."""
        if time.monotonic() > self._read_at + STALE_S:
            self._has_failed = True
        return np.nan if self._has_failed else self._closure

    def grip(self, closure: float) -> None:
        """Start to close the hand if `closure` is over 0.5, and otherwise to open it."""
        wants_closed = bool(closure > 0.5)
        if wants_closed != self._wants_closed:
            self._wants_closed = wants_closed
            self._command_changed.set()

    def halt(self) -> None:
        """End a motion that is under way. A finished grasp keeps its hold."""
        self._wants_closed = None
        if self._is_moving:
            threading.Thread(target=self._stop, daemon=True).start()

    def recover(self) -> None:
        """Clear a failure once the hand answers again. Raise a `RunError` if it does not."""
        self._wants_closed = None
        if np.isnan(self.closure):
            self._was_read.clear()
            if not self._was_read.wait(STALE_S):
                raise RunError("The gripper does not answer. Check its cable, and that it is on.")
            self._has_failed = False

    def _read(self) -> None:
        self._closure = min(max(1 - self._gripper.width / OPEN_WIDTH, 0), 1)
        self._read_at = time.monotonic()
        self._was_read.set()

    def _stop(self) -> None:
        with contextlib.suppress(Exception):
            self._gripper.stop()

    def _read_forever(self) -> None:
        failures = 0
        while True:
            try:
                self._read()
                failures = 0
            except Exception:  # franky's errors have no common base class
                failures += 1
                if failures >= MAX_FAILED_READS:
                    self._has_failed = True
                time.sleep(RETRY_S)

    def _run_commands(self) -> None:
        """Finish one command, and then run the newest.

        franky's own asynchronous calls would block until the previous command had finished.
        """
        while self._command_changed.wait():
            self._command_changed.clear()
            self._is_moving = True
            try:
                if self._wants_closed:
                    # With these two tolerances, a grasp succeeds on an object of any width.
                    self._gripper.grasp(0.0, SPEED, FORCE, OPEN_WIDTH, OPEN_WIDTH)
                elif self._wants_closed is not None:
                    self._gripper.move(OPEN_WIDTH, SPEED)
            except Exception:
                if self._wants_closed is not None:  # a halt raises too, and is no failure
                    self._has_failed = True
            self._is_moving = False
