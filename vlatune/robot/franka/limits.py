"""What a Franka's joints may do, from franka_description and libfranka's rate_limiting.h."""

from typing import NamedTuple, Self

import numpy as np

from vlatune.robot.file import RobotFile
from vlatune.spec import Array

MARGIN = 0.05  # radians kept from each stop
WRIST_FOLDS_AT = 0.7  # below this, joint 6 can bring the hand into the forearm


class Rating(NamedTuple):
    low: tuple[float, ...]
    high: tuple[float, ...]
    velocity: tuple[float, ...]
    acceleration: tuple[float, ...]


RATINGS = {
    "fr3": Rating(
        (-2.7437, -1.7837, -2.9007, -3.0421, -2.8065, 0.5445, -3.0159),
        (2.7437, 1.7837, 2.9007, -0.1518, 2.8065, 4.5169, 3.0159),
        (2.62, 2.62, 2.62, 2.62, 5.26, 4.18, 5.26),
        (10,) * 7,
    ),
    "panda": Rating(
        (-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973),
        (2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973),
        (2.175, 2.175, 2.175, 2.175, 2.61, 2.61, 2.61),
        (15, 7.5, 10, 12.5, 15, 20, 20),
    ),
}
# An FR3's speed toward a stop is capped at √(k · distance) − c. A Panda is held to the same.
NEAR_STOP_K = np.array([12, 5.17, 7, 8, 34, 11, 34])
NEAR_STOP_C = np.array([0.3, 0.2, 0.2, 0.3, 0.35, 0.35, 0.35])


class JointLimits(NamedTuple):
    """By joint, for one control tick. A step is the change in the target from tick to tick."""

    low: Array
    high: Array
    step: Array
    change: Array  # from one step to the next
    dt: float

    @classmethod
    def of(cls, robot: RobotFile) -> Self:
        low, high, velocity, acceleration = (np.array(row, float) for row in RATINGS[robot.model])
        low[5], dt = max(low[5], WRIST_FOLDS_AT), 1 / robot.rate_hz
        step, change = robot.speed * velocity * dt, robot.speed * acceleration * dt**2
        return cls(low + MARGIN, high - MARGIN, step, change, dt)

    def room(self, q: Array, toward: Array) -> Array:
        """From `q` to the limit that each joint is heading for."""
        return np.where(toward > 0, self.high - q, q - self.low)

    def step_near_stop(self, room: Array) -> Array:
        return (np.sqrt(NEAR_STOP_K * np.maximum(room + MARGIN, 0)) - NEAR_STOP_C) * self.dt
