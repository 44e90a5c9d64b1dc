"""A Franka's joint limits, from franka_description and libfranka's rate_limiting.h.

A step is the change in a joint's target from one tick (one control step) to the next.
"""

from typing import NamedTuple

import numpy as np

from vlatune.arrays import Array
from vlatune.robot.franka.file import FrankaFile
from vlatune.robot.motion import JointLimits

MARGIN = 0.05  # radians that targets keep from each end of a joint's range
MIN_WRIST_ANGLE = 0.7  # below this, joint 6 can fold the hand into the forearm
WRIST = 5  # the index of joint 6


class Rating(NamedTuple):
    """The maker's limits for each of the 7 joints, in rad, rad/s and rad/s²."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    velocity: tuple[float, ...]
    acceleration: tuple[float, ...]


RATINGS = {
    "fr3": Rating(
        low=(-2.7437, -1.7837, -2.9007, -3.0421, -2.8065, 0.5445, -3.0159),
        high=(2.7437, 1.7837, 2.9007, -0.1518, 2.8065, 4.5169, 3.0159),
        velocity=(2.62, 2.62, 2.62, 2.62, 5.26, 4.18, 5.26),
        acceleration=(10,) * 7,
    ),
    "panda": Rating(
        low=(-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973),
        high=(2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973),
        velocity=(2.175, 2.175, 2.175, 2.175, 2.61, 2.61, 2.61),
        acceleration=(15, 7.5, 10, 12.5, 15, 20, 20),
    ),
}
# An FR3 caps a joint's speed toward the end of its range at √(k · distance) − c. vlatune holds a
# Panda to the same.
NEAR_STOP_K = np.array([12, 5.17, 7, 8, 34, 11, 34])
NEAR_STOP_C = np.array([0.3, 0.2, 0.2, 0.3, 0.35, 0.35, 0.35])


def franka_limits(robot: FrankaFile) -> JointLimits:
    """Return the limits per tick, at the robot file's `speed` and `rate_hz`."""
    rating = RATINGS[robot.model]
    low = np.array(rating.low)
    low[WRIST] = max(low[WRIST], MIN_WRIST_ANGLE)
    dt = 1 / robot.rate_hz
    return JointLimits(
        low=low + MARGIN,
        high=np.array(rating.high) - MARGIN,
        max_step=robot.speed * np.array(rating.velocity, float) * dt,
        max_step_change=robot.speed * np.array(rating.acceleration, float) * dt**2,
        dt=dt,
    )


def max_step_near_stop(limits: JointLimits, room: Array) -> Array:
    """Return the largest step [..., 7] toward a limit that is `room` [..., 7] radians away."""
    distance_to_stop = np.maximum(room + MARGIN, 0)
    return (np.sqrt(NEAR_STOP_K * distance_to_stop) - NEAR_STOP_C) * limits.dt
