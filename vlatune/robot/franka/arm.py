"""The arm, through franky."""

import contextlib
import time
from collections.abc import Iterator
from xml.etree import ElementTree

import franky
import numpy as np

from vlatune.errors import InputError, RunError
from vlatune.robot.file import RobotFile
from vlatune.robot.franka.gripper import FrankaGripper
from vlatune.robot.franka.limits import RATINGS, JointLimits
from vlatune.robot.state import RobotState
from vlatune.spec import Array

HEADROOM = 1.5  # over the layer's own limits, for the ramps' corners and the tracking correction
JERK = 1000.0  # rad/s³; a fifth of the arm's
REST_MS = 300  # that a command stays in control after its stop, so that the next finds it running
MAX_SETTLE_S = 3.0  # on the arm's clock; the longest command, at 5 Hz, lasts under half of that
MAX_SILENT_S = 5.0  # on this machine's, while the arm's stands still
AT_REST = 0.02  # rad/s


class ReflexError(RunError):
    """The arm stopped itself. It can be recovered."""


class FrankaArm:
    def __init__(self, robot: RobotFile, address: str, is_realtime: bool) -> None:
        kernel = franky.RealtimeConfig.Enforce if is_realtime else franky.RealtimeConfig.Ignore
        try:
            self._robot = franky.Robot(address, realtime_config=kernel)
            # franky has just replaced the arm's thresholds with its own.
            self._robot.set_collision_behavior(robot.collision_torque, robot.collision_force)
            self._hand = FrankaGripper(franky.Gripper(address)) if robot.gripper else None
        except franky.RealtimeException as error:
            raise InputError(f"{error} Use a real-time kernel, or set realtime = false.") from None
        except Exception as error:  # franky's errors have no common base
            raise InputError(
                f"No Franka answers at {address}: {error}. Check the address, and that FCI is on."
            ) from None
        self._require_model(robot.model)
        # franky would run at a Panda's full speed.
        limits, rating = JointLimits.of(robot), RATINGS[robot.model]
        for limit, wanted in (
            (
                self._robot.joint_velocity_limit,
                np.minimum(HEADROOM * limits.step / limits.dt, rating.velocity),
            ),
            (
                self._robot.joint_acceleration_limit,
                np.minimum(HEADROOM * limits.change / limits.dt**2, rating.acceleration),
            ),
            (self._robot.joint_jerk_limit, np.full(7, JERK)),
        ):
            limit.set(np.minimum(wanted, limit.max))
        self._tick = franky.Duration(round(limits.dt * 1000))

    def read(self) -> RobotState:
        with _faults():
            self._robot.poll_motion()  # raises what the control thread met
            state = self._robot.state
        closure = self._hand.closure if self._hand else 0.0
        return RobotState(state.time.to_sec(), np.array(state.q), np.array(state.dq), closure)

    def ramp_through(self, velocities: Array) -> None:
        """Reach each of [m, 7] a tick after the last. They end in a stop, unless others come."""
        *moving, last = ({"target": row, "minimum_time": self._tick} for row in velocities)
        last["hold_target_duration"] = franky.Duration(REST_MS)
        waypoints = [franky.JointVelocityWaypoint(**point) for point in (*moving, last)]
        with _faults():
            self._robot.move(franky.JointVelocityWaypointMotion(waypoints), asynchronous=True)

    def grip(self, closure: float) -> None:
        if self._hand:
            self._hand.grip(closure)

    def halt_hand(self) -> None:
        if self._hand:
            self._hand.halt()

    def settle(self) -> None:
        """Wait for the last command's own stop, and force one if that does not come.

        The wait goes by the arm's clock, since a simulator on a busy machine runs far behind ours.
        """
        with _faults():
            started_s = clock_s = self._robot.state.time.to_sec()
            ticked_at = time.monotonic()
            while not self._robot.join_motion(0.25):
                if (newest_s := self._robot.state.time.to_sec()) != clock_s:
                    clock_s = newest_s
                    ticked_at = time.monotonic()
                is_silent = time.monotonic() - ticked_at > MAX_SILENT_S
                if is_silent or clock_s - started_s > MAX_SETTLE_S:
                    was_at_rest = np.abs(self._robot.state.dq).max() < AT_REST
                    self._force_stop()
                    if was_at_rest:  # under load, franky sometimes never ends a finished stop
                        return
                    raise RunError("The arm did not come to rest in time, so vlatune stopped it.")

    def recover(self) -> None:
        if self._hand:
            self._hand.recover()
        with contextlib.suppress(ReflexError):  # the one that the operator has just been told of
            self.settle()
        with _faults():
            if self._robot.has_errors:
                self._robot.recover_from_errors()

    def _force_stop(self) -> None:
        """franky keeps the stop as an error for the next call, where it would pass for a reflex."""
        self._robot.stop()
        try:
            self._robot.join_motion(MAX_SILENT_S)
        except franky.ControlException as error:
            if "command preempted!" not in str(error):
                raise

    def _require_model(self, model: str) -> None:
        """The arm's own description must allow all that the named model's limits do."""
        stops = [
            (float(limit.get("lower", "nan")), float(limit.get("upper", "nan")))
            for limit in ElementTree.fromstring(self._robot.model_urdf).findall(
                "joint[@type='revolute']/limit"
            )
        ]
        for joint, ((low, high), *ours) in enumerate(
            zip(stops, *RATINGS[model][:2], strict=False), 1
        ):
            if low > ours[0] + 0.01 or high < ours[1] - 0.01:
                raise InputError(
                    f"The arm's joint {joint} runs from {low:g} to {high:g}, and a {model}'s from "
                    f"{ours[0]:g} to {ours[1]:g}. Check the robot file's `model`."
                )


@contextlib.contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except (franky.ControlException, franky.CommandException) as error:
        raise ReflexError(f"The arm stopped itself: {str(error).splitlines()[0]}") from None
    except (franky.NetworkException, franky.ProtocolException) as error:
        raise ConnectionError(f"The link to the arm is lost: {error}") from None
