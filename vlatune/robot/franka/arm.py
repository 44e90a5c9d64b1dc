"""The Franka's driver. It controls the joints' velocities through the franky library.

A tick is one control step. The robot file is the TOML file that describes the arm.
"""

import contextlib
import time
from collections.abc import Iterator
from xml.etree import ElementTree

import franky
import numpy as np

from vlatune.errors import InputError, RunError
from vlatune.robot.base import Joint, JointCommand, Robot, RobotState
from vlatune.robot.franka.file import FrankaFile
from vlatune.robot.franka.gripper import FrankaGripper
from vlatune.robot.franka.limits import RATINGS, franka_limits
from vlatune.robot.franka.sim import run_simulator

# franky's limits are this factor above the safety layer's, for the corners of the velocity ramps
# and for the drift correction.
HEADROOM = 1.5
JERK = 1000.0  # rad/s³, a fifth of the arm's limit
# Velocity control drifts, so each command is corrected toward the planned path.
DRIFT_GAIN = 3.0  # per second
MAX_DRIFT_CORRECTION = 0.03  # rad/s
HOLD_MS = 300  # a command stays in control this long after it stops, so the next finds it running
MAX_SETTLE_S = 3.0  # on the arm's clock; the longest command, at 5 Hz, lasts under half of that
MAX_SILENT_S = 5.0  # on this machine's clock, while the arm's stands still
MAX_VELOCITY_AT_REST = 0.02  # rad/s
RANGE_TOLERANCE = 0.01  # radians by which the arm's own joint ranges may be narrower than rated


class ReflexError(RunError):
    """The arm stopped itself, as it does after a collision. `recover` clears this."""


class FrankaArm(Robot):
    """A Franka and its hand, at the robot file's address, or in franky-sim if `use_sim`."""

    def __init__(self, file: FrankaFile, use_sim: bool) -> None:
        self._file = file
        self._use_sim = use_sim
        self._limits = franka_limits(file)
        self._tick = franky.Duration(round(self._limits.dt * 1000))
        self._hand: FrankaGripper | None = None
        self._simulator = contextlib.ExitStack()
        ranges = zip(self._limits.low, self._limits.high, strict=True)
        self.joints = [
            Joint(f"joint {number}", low, high) for number, (low, high) in enumerate(ranges, 1)
        ]

    def connect(self) -> None:
        """Connect, check the arm's model, and set its collision thresholds and speed limits."""
        with contextlib.ExitStack() as stack:  # it ends the simulator if connecting fails
            address = stack.enter_context(run_simulator()) if self._use_sim else self._file.address
            self._open(address or "")
            self._check_model()
            self._set_motion_limits()
            self._simulator = stack.pop_all()

    def read(self) -> RobotState:
        """Return the joints in rad and rad/s, the hand's closure and the arm's own clock."""
        with _translating_errors():
            self._franky.poll_motion()  # raises any error that franky's control thread met
            state = self._franky.state
        return RobotState(
            joints=np.array(state.q),
            velocities=np.array(state.dq),
            gripper=self._hand.closure if self._hand else 0.0,
            clock_s=state.time.to_sec(),
        )

    def send(self, command: JointCommand) -> None:
        """Ramp through the command's velocities, one per tick. They end in a certified stop."""
        correction = DRIFT_GAIN * command.tracking_error
        velocities = command.velocities.copy()
        velocities[0] += correction.clip(-MAX_DRIFT_CORRECTION, MAX_DRIFT_CORRECTION)
        waypoints = [
            franky.JointVelocityWaypoint(target=velocity, minimum_time=self._tick)
            for velocity in velocities[:-1]
        ]
        at_rest = franky.JointVelocityWaypoint(
            target=velocities[-1],
            minimum_time=self._tick,
            hold_target_duration=franky.Duration(HOLD_MS),
        )
        motion = franky.JointVelocityWaypointMotion([*waypoints, at_rest])
        with _translating_errors():
            self._franky.move(motion, asynchronous=True)
        if self._hand:
            self._hand.grip(command.gripper)

    def stop(self) -> None:
        """Stop the hand. The arm is left to its last command, whose braking is proved safe."""
        if self._hand:
            self._hand.halt()

    def wait_until_still(self) -> None:
        """Wait for the last command to end, and force a stop if it does not.

        The wait goes by the arm's clock, since a simulator on a busy machine runs far behind ours.
        """
        with _translating_errors():
            started_s = self._franky.state.time.to_sec()
            clock_s = started_s
            clock_changed_at = time.monotonic()
            while not self._franky.join_motion(0.25):
                newest_s = self._franky.state.time.to_sec()
                if newest_s != clock_s:
                    clock_s = newest_s
                    clock_changed_at = time.monotonic()
                is_silent = time.monotonic() - clock_changed_at > MAX_SILENT_S
                if is_silent or clock_s - started_s > MAX_SETTLE_S:
                    was_at_rest = np.abs(self._franky.state.dq).max() < MAX_VELOCITY_AT_REST
                    self._force_stop()
                    if was_at_rest:  # under load, franky sometimes never ends a finished stop
                        return
                    raise RunError("The arm did not come to rest in time, so vlatune stopped it.")

    def recover(self) -> None:
        """Clear a reflex of the arm, or a failure of the hand."""
        if self._hand:
            self._hand.recover()
        with contextlib.suppress(ReflexError):  # the operator has just been told of this reflex
            self.wait_until_still()
        with _translating_errors():
            if self._franky.has_errors:
                self._franky.recover_from_errors()

    def close(self) -> None:
        """End the simulator, if there is one. franky disconnects when the process ends."""
        self._simulator.close()

    def _open(self, address: str) -> None:
        """Connect to the arm and the hand, and set the collision thresholds."""
        file = self._file
        needs_realtime = file.realtime and not self._use_sim
        kernel = franky.RealtimeConfig.Enforce if needs_realtime else franky.RealtimeConfig.Ignore
        try:
            self._franky = franky.Robot(address, realtime_config=kernel)
            # franky has just replaced the arm's thresholds with its own.
            self._franky.set_collision_behavior(file.collision_torque, file.collision_force)
            if file.gripper:
                self._hand = FrankaGripper(franky.Gripper(address))
        except franky.RealtimeException as error:
            raise InputError(f"{error} Use a real-time kernel, or set realtime = false.") from None
        except Exception as error:  # franky's errors have no common base class
            raise InputError(
                f"No Franka answers at {address}: {error}. Check the address, and that FCI is on."
            ) from None

    def _set_motion_limits(self) -> None:
        """Lower franky's limits, which would otherwise be a Panda's full speed."""
        limits = self._limits
        rating = RATINGS[self._file.model]
        velocity = np.minimum(HEADROOM * limits.max_step / limits.dt, rating.velocity)
        acceleration = np.minimum(
            HEADROOM * limits.max_step_change / limits.dt**2, rating.acceleration
        )
        for franky_limit, wanted in (
            (self._franky.joint_velocity_limit, velocity),
            (self._franky.joint_acceleration_limit, acceleration),
            (self._franky.joint_jerk_limit, np.full(7, JERK)),
        ):
            franky_limit.set(np.minimum(wanted, franky_limit.max))

    def _force_stop(self) -> None:
        """Abort the motion, and consume the error that franky keeps for the next call.

        That error would otherwise be taken for a reflex.
        """
        self._franky.stop()
        try:
            self._franky.join_motion(MAX_SILENT_S)
        except franky.ControlException as error:
            if "command preempted!" not in str(error):
                raise

    def _check_model(self) -> None:
        """Raise unless the arm's own URDF allows the whole range of the robot file's `model`."""
        model = self._file.model
        rating = RATINGS[model]
        urdf = ElementTree.fromstring(self._franky.model_urdf)
        urdf_limits = urdf.findall("joint[@type='revolute']/limit")
        ranges = zip(urdf_limits, rating.low, rating.high, strict=False)
        for number, (urdf_limit, rated_low, rated_high) in enumerate(ranges, 1):
            low = float(urdf_limit.get("lower", "nan"))
            high = float(urdf_limit.get("upper", "nan"))
            if low > rated_low + RANGE_TOLERANCE or high < rated_high - RANGE_TOLERANCE:
                raise InputError(
                    f"The arm's joint {number} runs from {low:g} to {high:g}, and a {model}'s from "
                    f"{rated_low:g} to {rated_high:g}. Check the robot file's `model`."
                )


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    """Turn franky's exceptions into those that the control loop expects."""
    try:
        yield
    except (franky.ControlException, franky.CommandException) as error:
        raise ReflexError(f"The arm stopped itself: {str(error).splitlines()[0]}") from None
    except (franky.NetworkException, franky.ProtocolException) as error:
        raise ConnectionError(f"The link to the arm is lost: {error}") from None
