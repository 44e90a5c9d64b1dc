"""The safety layer: it chooses among candidate chunks, and gives out only certified targets."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from vlatune.errors import InputError, match_choice
from vlatune.robot.certify import Certifier
from vlatune.robot.file import ACTIONS, Obstacle, RobotFile
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.limits import MARGIN, JointLimits
from vlatune.robot.paths import Motion, braking, follow
from vlatune.spec import Array

CHECKS_A_TICK = 110  # of poses, for each tick to be certified; about a millisecond
SHORTENINGS = (0.5, 0.2)  # of a first step's departure from braking
COUNTS = ("cycles", "clips", "vetoes", "prefixes", "shortened", "stops")


class SafetyLayer:
    """For one episode, from rest at `joints`. What it has certified always ends at rest."""

    def __init__(
        self,
        robot: RobotFile,
        joints: Array | Sequence[float],
        obstacles: Sequence[Obstacle] = (),
        gripper: float = 0.0,
    ) -> None:
        """`obstacles` are besides the file's own."""
        self.robot, self.body, self.limits = (
            robot,
            CollisionModel(robot, obstacles),
            JointLimits.of(robot),
        )
        self.motion, self._gripper = Motion(np.array(joints, float), np.zeros(7)), gripper
        self.tallies = Counter(dict.fromkeys(COUNTS, 0))
        self._certifier = Certifier(self.body, self.limits, robot.clearance)
        self._queue: list[tuple[Array, float, bool]] = []  # a step, its gripper, if it was clipped
        if fault := fault_at(robot, self.body, self.motion.target):
            raise InputError(f"The arm cannot start there: {fault}.")

    def choose(self, candidates: Array, kind: str | None = None) -> tuple[int, int]:
        """Take over with one of [K, n, A], best first. Gives its index, and the ticks certified.

        That is the first that is wholly safe; or else the longest safe prefix; or else a shortened
        step; or else none, and the stop that was certified before goes on.
        """
        kind, candidates = (
            match_choice("kind", kind or self.robot.actions, ACTIONS),
            np.asarray(candidates),
        )
        size = self.robot.action_size(kind)
        if candidates.shape[2:] != (size,) or not candidates.size:
            raise InputError(f"candidates must be [K, n, {size}], not {list(candidates.shape)}.")
        (K, n), certifier = candidates.shape[:2], self._certifier
        is_finite = np.asarray(np.isfinite(candidates).all(axis=(1, 2)))
        candidates = np.where(is_finite[:, None, None], candidates, 0).astype(np.float64)
        steps, clipped = follow(self.motion, candidates, kind, self.limits, self.body)
        safe, certifier.checks_left = np.zeros(K, int), CHECKS_A_TICK * max(n, 8)
        for batch in np.split(np.flatnonzero(is_finite), [1, 4]):  # the best is usually safe
            if len(batch) and safe.max() < n:
                safe[batch] = certifier.safe_ticks(self.motion, steps[batch])
        best, ticks = int(safe.argmax()), int(safe.max())
        self.tallies.update(cycles=1, vetoes=best if ticks == n else K, prefixes=int(0 < ticks < n))
        if not ticks and is_finite.any():
            brake, shares = braking(self.motion.step, self.limits)[0], np.array(SHORTENINGS)
            short = (brake + shares[:, None, None] * (steps[:, 0] - brake)).reshape(-1, 1, 7)
            tried, certifier.checks_left = np.flatnonzero(np.tile(is_finite, 2)), 2 * CHECKS_A_TICK
            for index in tried[certifier.safe_ticks(self.motion, short[tried]) > 0][:1]:
                best, ticks = int(index % K), 1
                steps[best, 0], clipped[best, 0] = short[index, 0], True
                self.tallies["shortened"] += 1
        self.tallies["stops"] += not ticks
        grips = candidates[best, :, -1] if self.robot.gripper else np.zeros(n)
        self._queue = list(zip(steps[best, :ticks], grips, clipped[best].tolist(), strict=False))
        return best, ticks

    def advance(self, count: int) -> Array:
        """The next targets [count, 7], then any gripper's. Past the plan, they are a stop."""
        targets = np.empty((count, 8))
        for tick in range(count):
            if self._queue:
                step, self._gripper, was_clipped = self._queue.pop(0)
                self.tallies["clips"] += was_clipped
            else:
                step = braking(self.motion.step, self.limits)[0]
            self.motion = Motion(self.motion.target + step, step)
            targets[tick] = *self.motion.target, self._gripper
        return targets[:, : 7 + self.robot.gripper]

    def plan_end(self) -> tuple[Array, float]:
        """The joints and the gripper at the last tick that is certified."""
        steps = sum(step for step, *_ in self._queue)
        return self.motion.target + steps, self._queue[-1][1] if self._queue else self._gripper

    def stop(self) -> None:
        """Drop the plan."""
        self._queue = []


def fault_at(robot: RobotFile, body: CollisionModel, joints: Array) -> str | None:
    """Why the arm may not stand there."""
    low, high, *_ = JointLimits.of(robot)
    for joint in np.flatnonzero(~((low - MARGIN / 2 <= joints) & (joints <= high + MARGIN / 2))):
        span = f"{low[joint]:.2f} to {high[joint]:.2f}"
        return f"joint {joint + 1} is at {joints[joint]:.2f}, outside {span}"
    if body.clearances(joints[None])[0] < robot.clearance:
        return f"{body.nearest(joints)}, under the clearance"
    return None
