"""franky's Robot and Gripper, on a clock that moves only while vlatune waits."""

import time
from types import SimpleNamespace

import franky
import numpy as np

PREEMPTED = "libfranka: Move command preempted!"


class FakeFranky:
    """Follows its velocity waypoints exactly. It also stands in for the `time` module."""

    model_urdf = "<robot/>"
    has_errors = False

    def __init__(self, joints):
        self.joints = np.array(joints, float)
        self.velocities = np.zeros(7)
        self.wall_s = 1.0
        self.clock_s = 1.0
        self.pace = 1.0  # of its own clock
        self.is_stuck = False  # in a motion that never ends
        self.error = None  # that its control thread met
        self.thresholds = None
        self.moves = []  # the time of each
        self.stops = 0
        self.meanwhile = lambda: None  # what else happens as time passes
        self._ramp = ([0.0], [self.velocities])
        self._ends_s = 0.0
        limit = SimpleNamespace(max=np.full(7, np.inf), set=lambda values: None)
        self.joint_velocity_limit = self.joint_acceleration_limit = self.joint_jerk_limit = limit

    def install(self, monkeypatch):
        monkeypatch.setattr(franky, "Robot", self._connect)
        monkeypatch.setattr(franky, "JointVelocityWaypoint", SimpleNamespace)
        monkeypatch.setattr(franky, "JointVelocityWaypointMotion", list)
        for module in ("robot.franka.arm", "robot.loop", "control.realtime"):
            monkeypatch.setattr(f"vlatune.{module}.time", self)
        return self

    def _connect(self, address, default_torque_threshold=20, default_force_threshold=30, **_):
        self.thresholds = ([default_torque_threshold] * 7, [default_force_threshold] * 6)
        return self

    def monotonic(self):
        return self.wall_s

    time = monotonic

    def sleep(self, seconds):
        steps = int(np.ceil(seconds / 0.01))
        for dt in [seconds / steps] * steps:
            self.wall_s += dt
            self.clock_s += dt * self.pace
            times, rows = self._ramp
            reached = np.array([np.interp(self.clock_s, times, row) for row in np.transpose(rows)])
            self.joints = self.joints + (self.velocities + reached) / 2 * dt * self.pace
            self.velocities = reached
            self.meanwhile()

    @property
    def state(self):
        clock = franky.Duration(int(self.clock_s * 1000))
        return SimpleNamespace(time=clock, q=self.joints, dq=self.velocities)

    def set_collision_behavior(self, torques, forces):
        self.thresholds = (list(torques), list(forces))

    def move(self, waypoints, asynchronous):
        self.poll_motion()
        self.moves.append(self.wall_s)
        times = self.clock_s + np.cumsum([0, *(one.minimum_time.to_sec() for one in waypoints)])
        self._ramp = (times, [self.velocities, *(one.target for one in waypoints)])
        self._ends_s = times[-1] + waypoints[-1].hold_target_duration.to_sec()

    def poll_motion(self):
        error, self.error = self.error, None
        if error:
            raise error
        return self.is_stuck or self.clock_s < self._ends_s

    def join_motion(self, timeout):
        until = self.wall_s + timeout
        while self.poll_motion() and self.wall_s < until:
            self.sleep(0.01)
        return not self.poll_motion()

    def stop(self):
        self.stops += 1
        self.is_stuck = False
        self._ends_s = 0.0
        self.error = franky.ControlException(PREEMPTED)


class FakeGripper:
    """Half open. Its next `failures` reads fail."""

    def __init__(self):
        self.failures = 0
        self.reads = 0

    @property
    def width(self):
        time.sleep(0.01)
        if self.failures:
            self.failures -= 1
            raise franky.NetworkException("libfranka: UDP receive: Timeout")
        self.reads += 1
        return 0.04
