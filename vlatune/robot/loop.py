"""The control loop and its watchdogs.

Every command carries its own certified stop. So to halt the arm, the loop only stops sending, and
the arm halts just the same if this process freezes.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import TextIO

import numpy as np

from vlatune.errors import RunError
from vlatune.robot.cameras import CameraReader
from vlatune.robot.franka.arm import FrankaArm
from vlatune.robot.paths import Motion, braking
from vlatune.robot.safety import SafetyLayer
from vlatune.robot.state import RobotState
from vlatune.spec import Array

SILENT_TICKS = 1.5  # of the driver's heart or the arm's clock; that ends commands within three
STALE_TICKS, LEAST_STALE_S = 2, 0.1  # of a frame
LEAD = 0.5  # of a tick, by which the next target is worked out ahead of its sending
GAIN, MOST_CORRECTION = 3.0, 0.03  # against drift: per second, and in rad/s
POLL_S = 0.002


class Halted(Exception):  # noqa: N818  the operator's wish is no error
    pass


class ControlLoop:
    def __init__(
        self,
        arm: FrankaArm,
        feeds: Mapping[str, CameraReader],
        heart: int,
        dt: float,
        trace: TextIO | None,
        halt: threading.Event,
    ) -> None:
        self._arm, self._feeds, self._heart, self._dt, self._trace = arm, feeds, heart, dt, trace
        self._halt = halt
        os.set_blocking(heart, False)

    def run(
        self,
        layer: SafetyLayer,
        next_target: Callable[[RobotState], Array | None],
        is_live: bool = True,
    ) -> None:
        """Until `next_target`, which advances `layer`, gives None. The arm is then at rest.

        Ticks go by the arm's own clock.
        """
        self._heard = self._ticked = time.monotonic()
        self._clock_s, due = -1.0, None
        try:
            while True:
                before, reading = (
                    layer.motion,
                    self._wait_until(due - LEAD * self._dt if due else 0),
                )
                if (target := next_target(reading)) is None:
                    break
                if due is None:  # the arm was at rest for however long the first target took
                    self._ticked = time.monotonic()
                    due = self._arm.read().clock_s
                reading = self._wait_until(due)
                if is_live:
                    self._send(layer, before, reading, reading.clock_s - due)
                    self._arm.grip(target[-1])
                self._note("move" if is_live else "would move", reading, target)
                due += self._dt
        except Exception as error:
            self._arm.halt_hand()
            self._note(f"stop: {error}" if str(error) else "stop", None, None)
            if not isinstance(error, ConnectionError):
                self._arm.settle()
            raise
        self._arm.settle()

    def _send(self, layer: SafetyLayer, before: Motion, reading: RobotState, late_s: float) -> None:
        if late_s > self._dt:
            raise RunError(f"The control loop fell {late_s * 1000:.0f} ms behind.")
        planned = before.target + before.step * (late_s / self._dt - 0.5)
        if (gap := layer.body.apart(planned, reading.joints)) > layer.robot.clearance / 2:
            raise RunError(f"The arm is {gap * 100:.1f} cm from its certified path.")
        step = layer.motion.step
        velocities = np.vstack([step, braking(step, layer.limits)]) / self._dt
        velocities[0] += (GAIN * (planned - reading.joints)).clip(-MOST_CORRECTION, MOST_CORRECTION)
        self._arm.ramp_through(velocities)

    def _wait_until(self, clock_s: float) -> RobotState:
        while (reading := self._watch()).clock_s < clock_s:
            time.sleep(min(max(clock_s - reading.clock_s - POLL_S, POLL_S / 2), self._dt / 4))
        return reading

    def _watch(self) -> RobotState:
        """The arm's state, if all is well."""
        reading, now = self._arm.read(), time.monotonic()
        if self._halt.is_set():
            raise Halted
        try:
            if not os.read(self._heart, 65_536):
                raise RunError("The policy's process has gone.")
            self._heard = now
        except BlockingIOError:
            if now - self._heard > SILENT_TICKS * self._dt:
                raise RunError("The policy's process has frozen.") from None
        if reading.clock_s != self._clock_s:  # for a second after the link dies, only this shows it
            self._clock_s, self._ticked = reading.clock_s, now
        elif now - self._ticked > SILENT_TICKS * self._dt:
            raise ConnectionError("The arm's clock has stopped.")
        if not np.isfinite([*reading.joints, *reading.velocities, reading.gripper]).all():
            raise RunError("The arm's state is NaN, or the gripper has failed.")
        for name, feed in self._feeds.items():
            if feed.age_s > max(STALE_TICKS * self._dt, LEAST_STALE_S):
                raise RunError(f"The camera {name!r} has frozen.")
        return reading

    def _note(self, event: str, reading: RobotState | None, target: Array | None) -> None:
        if self._trace:
            line: dict[str, object] = {"time": time.time(), "event": event}
            if reading is not None and target is not None:
                line |= {"joints": reading.joints.tolist(), "target": target.tolist()}
            print(json.dumps(line), file=self._trace, flush=True)
