"""Proof that a motion, and a stop from any tick of it, keeps its limits and its clearance.

A stretch of the path is safe if the clearance at its middle exceeds the furthest that any part of
the arm can move within it. One that is not is halved. What cannot be proved counts as unsafe.
"""

import numpy as np

from vlatune.robot.franka.collision_model import LEVERS, CollisionModel
from vlatune.robot.franka.limits import JointLimits
from vlatune.robot.paths import Motion, braking
from vlatune.spec import Array

FINEST = 0.0005  # metres of possible movement, below which a stretch is not halved again
ROOM_AT_REST = 0.003  # beyond the clearance, so that a way out can be proved later


class Certifier:
    def __init__(self, body: CollisionModel, limits: JointLimits, clearance: float) -> None:
        self._body, self._limits, self._clearance = body, limits, clearance
        self.checks_left = 0  # of poses; its caller bounds a cycle's time by it

    def safe_ticks(self, start: Motion, steps: Array) -> Array:
        """For each of `steps` [K, n, 7]: how many may be taken, with a stop after any of them."""
        K, n = steps.shape[:2]
        limits, targets = self._limits, start.target + steps.cumsum(axis=1)
        earlier = np.concatenate([np.broadcast_to(start.step, (K, 1, 7)), steps[:, :-1]], axis=1)
        rest = targets + braking(steps, limits).sum(axis=2)
        room = limits.room(rest, steps)
        is_still = steps == 0  # such a joint is where it was, which may be just past a soft limit
        sound = (
            (np.abs(steps) <= limits.step + 1e-12)
            & (np.abs(steps - earlier) <= limits.change + 1e-12)
            & (is_still | (room >= 0))
            & (is_still | (np.abs(steps) <= limits.step_near_stop(room - np.abs(steps) / 2)))
        ).all(axis=2)  # NaN fails each of these
        safe = np.where(sound.all(axis=1), n, sound.argmin(axis=1))

        # Three Bézier curves a tick: the tick itself, the stop after it, and the pose at rest.
        corner, after = targets - steps, targets - steps / 2
        shapes = (
            (corner - earlier / 2, corner, after),
            (after, (after + rest) / 2, rest),
            (rest,) * 3,
        )
        curves = np.array(shapes).transpose(3, 2, 0, 1, 4).reshape(-1, 3, 7)  # by tick first
        tick, candidate, kind = np.indices((n, K, 3)).reshape(3, -1)
        needed = self._clearance + ROOM_AT_REST * (kind == 2)
        pace = 2 * (np.abs(np.diff(curves, axis=1)) @ LEVERS).max(axis=1)  # metres, for u of 0 to 1

        which, u, half = np.arange(len(curves)), np.full(len(curves), 0.5), 0.5
        while (is_open := tick[which] < safe[candidate[which]]).any():
            which, u = which[is_open], u[is_open]
            count = min(len(which), self.checks_left)
            self.checks_left -= count
            weights = np.stack([(1 - u) ** 2, 2 * u * (1 - u), u**2], axis=1)[:count, None]
            spare = np.full(len(which), -np.inf)
            spare[:count] = self._body.clearances((weights @ curves[which[:count]])[:, 0])
            spare, reach = spare - needed[which], pace[which] * half
            fails = (spare < 0) | ((spare < reach) & (reach < FINEST))
            np.minimum.at(safe, candidate[which[fails]], tick[which[fails]])
            is_unsure, half = ~fails & (spare < reach), half / 2
            which, u = which[is_unsure].repeat(2), np.ravel(u[is_unsure, None] + [-half, half])
        return safe
