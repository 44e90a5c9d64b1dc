"""Joint limits per control tick, and simple motions that respect them.

The arm gets one target per tick. A "step" is the change in the target from one tick to the next,
so it is a velocity multiplied by the length of a tick. J is the number of joints.
"""

from typing import NamedTuple, Self

import numpy as np

from vlatune.arrays import Array

HOMING_SPEED = 0.7  # the fraction of the limits that a straight path uses


class Motion(NamedTuple):
    """The latest joint target, and the step that led to it."""

    target: Array  # [J]
    step: Array  # [J]

    @classmethod
    def at_rest(cls, joints: Array) -> Self:
        """Return the motion of an arm that stands still at `joints` [J]."""
        return cls(joints, np.zeros(len(joints)))


class JointLimits(NamedTuple):
    """The limits on each joint's targets, as arrays [J] in the robot's units."""

    low: Array
    high: Array
    max_step: Array  # the velocity limit, per tick
    max_step_change: Array  # the acceleration limit, per tick squared; infinite if there is none
    dt: float  # seconds per tick

    def room(self, joints: Array, direction: Array) -> Array:
        """Return each joint's distance to the end of its range, in the sign of `direction`."""
        return np.where(direction > 0, self.high - joints, joints - self.low)


def braking_steps(step: Array, limits: JointLimits) -> Array:
    """Return the steps [..., m, J] that slow `step` [..., J] to rest along a straight line.

    The last step is always zero.
    """
    ticks_to_stop = (np.abs(step) / limits.max_step_change).max(axis=-1, keepdims=True)
    ticks = np.arange(1, max(np.ceil(ticks_to_stop.max()), 1) + 1)
    speed_left = np.maximum(1 - ticks / np.maximum(ticks_to_stop, 1), 0)
    return speed_left[..., None] * step[..., None, :]


def straight_path(start: Array, end: Array, limits: JointLimits) -> Array:
    """Return targets [n, J] along a straight line in joint space, from rest to rest."""
    distance = np.abs(end - start) / HOMING_SPEED
    # The curve 3u² - 2u³ has a peak velocity of 1.5 and a peak acceleration of 6.
    ticks_for_velocity = (1.5 * distance / limits.max_step).max()
    ticks_for_acceleration = np.sqrt(6 * distance / limits.max_step_change).max()
    ticks = max(ticks_for_velocity, ticks_for_acceleration, 1)
    u = np.linspace(0, 1, int(np.ceil(ticks)) + 1)[1:, None]
    return start + u**2 * (3 - 2 * u) * (end - start)
