"""The control loop, which sends one command per tick, and the watchdogs that end it.

Every command comes to rest if no other follows. So the arm is safe as soon as the loop stops
sending, even if the reason is that this process has frozen.

A tick is one control step. A step is the change in the joint targets from one tick to the next.
"""

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import TextIO

import numpy as np

from vlatune.arrays import Array
from vlatune.errors import RunError
from vlatune.robot.base import JointCommand, Robot, RobotState
from vlatune.robot.cameras import CameraReader
from vlatune.robot.motion import Motion, braking_steps
from vlatune.robot.safety import SafetyLayer

# The watchdog timeout for the main process's heartbeat and for the arm's clock. With this value,
# commands end within 3 ticks of the fault.
MAX_SILENT_TICKS = 1.5
# A camera has frozen when its newest image is older than both of these.
STALE_IMAGE_TICKS = 2
STALE_IMAGE_S = 0.1
LEAD_TICKS = 0.5  # each target is computed this long before it is sent
POLL_S = 0.002  # this close to a deadline, the loop polls the arm as fast as it can


class Halted(Exception):  # noqa: N818  a request to stop is not an error
    """The operator pressed a key while the arm was moving."""


class ControlLoop:
    """Sends a safety layer's targets to a robot, and checks every watchdog while it waits.

    Args:
        robot: A connected driver.
        cameras: The cameras that the policy uses, by name.
        heartbeat_fd: A pipe that the main process writes to for as long as it is alive.
        dt: The length of a tick, in seconds.
        trace: A file that gets one line of JSON per command.
        halt: The event that is set when the operator presses a key.
    """

    def __init__(
        self,
        robot: Robot,
        cameras: Mapping[str, CameraReader],
        heartbeat_fd: int,
        dt: float,
        trace: TextIO | None,
        halt: threading.Event,
    ) -> None:
        self._robot = robot
        self._cameras = cameras
        self._heartbeat_fd = heartbeat_fd
        self._dt = dt
        self._trace = trace
        self._halt = halt
        self._clock_s = -math.inf  # the arm's clock at the latest reading
        self._clock_changed_at = 0.0  # on this machine's clock, as is the next
        self._heartbeat_at = 0.0
        os.set_blocking(heartbeat_fd, False)

    def run(
        self,
        layer: SafetyLayer,
        next_target: Callable[[RobotState], Array | None],
        is_live: bool = True,
    ) -> None:
        """Send one command per tick until `next_target` returns None, and leave the arm at rest.

        `next_target` must advance `layer` by one tick and return that target. Unless `is_live`, the
        robot is only read. A watchdog or a key stops the arm and raises an exception.
        """
        try:
            self._run_ticks(layer, next_target, is_live)
        except ConnectionError as error:
            if is_live:
                with contextlib.suppress(ConnectionError, RunError):  # the link is probably dead
                    self._robot.stop()
            self._write_trace(f"stop: {error}")
            raise
        except Exception as error:
            try:
                if is_live:
                    self._robot.stop()
            except RunError as failure:
                raise RunError(f"{error} {failure}".strip()) from failure
            finally:
                self._write_trace(f"stop: {error}" if str(error) else "stop")
                self._robot.wait_until_still()
            raise
        self._robot.wait_until_still()

    def _run_ticks(
        self, layer: SafetyLayer, next_target: Callable[[RobotState], Array | None], is_live: bool
    ) -> None:
        """Compute each target half a tick early, and send it when it is due."""
        self._clock_s = -math.inf
        self._heartbeat_at = time.monotonic()
        due_s: float | None = None  # when the next command is due, on the arm's clock
        while True:
            previous = layer.motion
            if due_s is None:
                state = self._read_and_check()
            else:
                state = self._wait_until(due_s - LEAD_TICKS * self._dt)
            target = next_target(state)
            if target is None:
                return
            if due_s is None:
                # The first target may take any time, since the arm is at rest. Ticks start now.
                self._clock_changed_at = time.monotonic()
                due_s = _clock_of(self._robot.read())
            state = self._wait_until(due_s)
            if is_live:
                self._send(layer, previous, state, late_s=self._clock_s - due_s)
            self._write_trace("move" if is_live else "would move", state, target)
            due_s += self._dt

    def _send(self, layer: SafetyLayer, previous: Motion, state: RobotState, late_s: float) -> None:
        """Send the layer's latest target, unless the loop is late or the arm is off its path."""
        if late_s > self._dt:
            raise RunError(f"The control loop fell {late_s * 1000:.0f} ms behind.")
        # The planned path trails the targets by half a tick.
        planned = previous.target + previous.step * (late_s / self._dt - 0.5)
        if fault := layer.arm.tracking_fault(planned, state.joints):
            raise RunError(fault)
        step = layer.motion.step
        steps_to_rest = np.vstack([step, braking_steps(step, layer.limits)])
        command = JointCommand(
            positions=layer.motion.target,
            velocities=steps_to_rest / self._dt,
            tracking_error=planned - state.joints,
            gripper=layer.gripper,
        )
        self._robot.send(command)

    def _wait_until(self, clock_s: float) -> RobotState:
        """Check the watchdogs until the arm's clock reaches `clock_s`, and return its state."""
        while True:
            state = self._read_and_check()
            remaining_s = clock_s - self._clock_s
            if remaining_s <= 0:
                return state
            sleep_s = max(remaining_s - POLL_S, POLL_S / 2)
            time.sleep(min(sleep_s, self._dt / 4))

    def _read_and_check(self) -> RobotState:
        """Return the arm's state, or raise if the operator or any watchdog calls for a stop."""
        state = self._robot.read()
        now = time.monotonic()
        if self._halt.is_set():
            raise Halted
        self._check_heartbeat(now)
        self._check_clock(_clock_of(state), now)
        if not _is_finite(state):
            raise RunError("The arm's state is NaN, or the gripper has failed.")
        max_age_s = max(STALE_IMAGE_TICKS * self._dt, STALE_IMAGE_S)
        for name, camera in self._cameras.items():
            if camera.age_s > max_age_s:
                raise RunError(f"The camera {name!r} has frozen.")
        return state

    def _check_heartbeat(self, now: float) -> None:
        """Raise if the main process has exited, or has been silent for too long."""
        try:
            beats = os.read(self._heartbeat_fd, 65_536)
        except BlockingIOError:
            if now - self._heartbeat_at > MAX_SILENT_TICKS * self._dt:
                raise RunError("The policy's process has frozen.") from None
            return
        if not beats:
            raise RunError("The policy's process has gone.")
        self._heartbeat_at = now

    def _check_clock(self, clock_s: float, now: float) -> None:
        """Raise if the arm's clock stands still, which can be the first sign of a dead link."""
        if clock_s > self._clock_s:
            self._clock_s = clock_s
            self._clock_changed_at = now
        elif now - self._clock_changed_at > MAX_SILENT_TICKS * self._dt:
            raise ConnectionError("The arm's clock has stopped.")

    def _write_trace(
        self, event: str, state: RobotState | None = None, target: Array | None = None
    ) -> None:
        if self._trace is None:
            return
        line: dict[str, object] = {"time": time.time(), "event": event}
        if state is not None and target is not None:
            line["joints"] = state.joints.tolist()
            line["target"] = target.tolist()
        print(json.dumps(line), file=self._trace, flush=True)


def _clock_of(state: RobotState) -> float:
    """Return the arm's clock in seconds, or this machine's if the arm has none."""
    return time.monotonic() if state.clock_s is None else state.clock_s


def _is_finite(state: RobotState) -> bool:
    numbers = [*state.joints, state.gripper, _clock_of(state)]
    if state.velocities is not None:
        numbers.extend(state.velocities)
    return bool(np.isfinite(numbers).all())
