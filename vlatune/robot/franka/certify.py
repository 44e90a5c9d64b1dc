"""Prove that a motion, and braking from any tick of it, keeps the limits and the clearance.

A segment of the path is safe if the clearance at its middle exceeds the furthest that any part of
the arm can move within it. Otherwise the segment is halved, and each half is checked. Whatever
cannot be proved counts as unsafe.

K is the number of candidate motions, and n their length in ticks (control steps). A step is the
change in the 7 joint targets from one tick to the next.
"""

import numpy as np

from vlatune.arrays import Array
from vlatune.robot.franka.collision_model import LEVERS, CollisionModel
from vlatune.robot.franka.limits import max_step_near_stop
from vlatune.robot.motion import JointLimits, Motion, braking_steps

MIN_SEGMENT_TRAVEL = 0.0005  # metres: a segment in which the arm moves less is not halved again
EXTRA_CLEARANCE_AT_REST = 0.003  # metres, so that a way out of that pose can be proved later
CURVES_PER_TICK = 3  # the tick itself, the braking after it, and the pose at rest
AT_REST = 2  # the index of the last of those


class Certifier:
    """Finds how much of each candidate motion is safe."""

    def __init__(self, body: CollisionModel, limits: JointLimits, clearance: float) -> None:
        self._body = body
        self._limits = limits
        self._clearance = clearance
        # How many more poses may be checked. The caller sets this, to bound the time.
        self.checks_left = 0

    def safe_ticks(self, start: Motion, steps: Array) -> Array:
        """Return how many of each candidate's `steps` [K, n, 7] may be taken from `start`: [K].

        The arm can brake safely after any of those steps.
        """
        K = len(steps)
        targets = start.target + steps.cumsum(axis=1)
        first_step = np.broadcast_to(start.step, (K, 1, 7))
        previous_steps = np.concatenate([first_step, steps[:, :-1]], axis=1)
        rest_poses = targets + braking_steps(steps, self._limits).sum(axis=2)
        safe = self._ticks_within_limits(steps, previous_steps, rest_poses)

        # Each curve is a quadratic Bézier curve, given by its three control points.
        previous_targets = targets - steps
        tick_ends = targets - steps / 2
        during_tick = (previous_targets - previous_steps / 2, previous_targets, tick_ends)
        while_braking = (tick_ends, (tick_ends + rest_poses) / 2, rest_poses)
        at_rest = (rest_poses, rest_poses, rest_poses)
        curves = np.array((during_tick, while_braking, at_rest))  # [curve, point, K, n, 7]
        return self._ticks_clear(curves.transpose(3, 2, 0, 1, 4), safe)

    def _ticks_within_limits(self, steps: Array, previous_steps: Array, rest_poses: Array) -> Array:
        """Count each candidate's leading steps that keep the joint limits: [K].

        All three arguments are [K, n, 7]. A NaN fails every comparison, so it counts as unsafe.
        """
        limits = self._limits
        room = limits.room(rest_poses, steps)
        # A still joint is always allowed, because it may stand just past a limit's margin.
        is_still = steps == 0
        speed = np.abs(steps)
        is_allowed = (
            (speed <= limits.max_step + 1e-12)
            & (np.abs(steps - previous_steps) <= limits.max_step_change + 1e-12)
            & (is_still | (room >= 0))
            & (is_still | (speed <= max_step_near_stop(limits, room - speed / 2)))
        ).all(axis=2)
        return np.where(is_allowed.all(axis=1), steps.shape[1], is_allowed.argmin(axis=1))

    def _ticks_clear(self, curves: Array, safe: Array) -> Array:
        """Lower `safe` [K] to each candidate's first tick that is not proved to be clear.

        `curves` is [n, K, curve, control point, 7]. Early ticks come first, so that they get the
        checks if there are too few for all.
        """
        n, K = curves.shape[:2]
        curves = curves.reshape(-1, 3, 7)
        tick, candidate, curve_kind = np.indices((n, K, CURVES_PER_TICK)).reshape(3, -1)
        needed = self._clearance + EXTRA_CLEARANCE_AT_REST * (curve_kind == AT_REST)
        # No part of the arm moves faster than this along a curve, in metres per unit of u.
        # A quadratic Bézier curve's derivative is at most twice its longer control leg, and LEVERS
        # holds the most metres that any part moves per radian of each joint.
        max_speed = 2 * (np.abs(np.diff(curves, axis=1)) @ LEVERS).max(axis=1)

        # Each unproved segment is a curve's index, and the parameter u (0 to 1) of its middle.
        segments = np.arange(len(curves))
        u = np.full(len(curves), 0.5)
        half_width = 0.5
        while True:
            still_matters = tick[segments] < safe[candidate[segments]]
            if not still_matters.any():
                return safe
            segments = segments[still_matters]
            u = u[still_matters]
            spare = self._clearances(curves, segments, u) - needed[segments]
            travel = max_speed[segments] * half_width
            is_unproved = spare < travel
            fails = (spare < 0) | (is_unproved & (travel < MIN_SEGMENT_TRAVEL))
            np.minimum.at(safe, candidate[segments[fails]], tick[segments[fails]])
            needs_halving = ~fails & is_unproved
            half_width = half_width / 2
            segments = segments[needs_halving].repeat(2)
            u = np.ravel(u[needs_halving, None] + [-half_width, half_width])

    def _clearances(self, curves: Array, segments: Array, u: Array) -> Array:
        """Return the clearance at the middle of each segment, or -inf once the checks run out."""
        count = min(len(segments), self.checks_left)
        self.checks_left -= count
        weights = np.stack([(1 - u) ** 2, 2 * u * (1 - u), u**2], axis=1)[:count, None]
        poses = (weights @ curves[segments[:count]])[:, 0]
        clearances = np.full(len(segments), -np.inf)
        clearances[:count] = self._body.clearances(poses)
        return clearances
