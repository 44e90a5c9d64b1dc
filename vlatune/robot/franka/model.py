"""A Franka's safety rules: its joint limits, and a proof that each motion is free of collisions.

A tick is one control step. A step is the change in the 7 joint targets from one tick to the next. K
is the number of candidate chunks, and n their length.
"""

from collections.abc import Sequence

import numpy as np

from vlatune.arrays import Array
from vlatune.robot.base import RobotState
from vlatune.robot.franka.actions import follow_actions
from vlatune.robot.franka.certify import Certifier
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.file import ACTIONS, FrankaFile
from vlatune.robot.franka.limits import MARGIN, franka_limits
from vlatune.robot.franka.state import GOAL_TOLERANCE, franka_state
from vlatune.robot.franka.surroundings import Obstacle
from vlatune.robot.model import ArmModel, SafePlan
from vlatune.robot.motion import Motion, braking_steps

CHECKS_PER_TICK = 110  # poses that may be checked per tick to certify; they take about 1 ms
MIN_BUDGET_TICKS = 8  # a shorter chunk still gets the checks for this many ticks
# Candidates are certified in three batches, split at these ranks: the best alone, since it is
# usually safe, then the next three, and then the rest.
BATCH_SPLITS = [1, 4]
SHORTENINGS = (0.5, 0.2)  # the fractions of the way from braking to a first step that are tried


class FrankaModel(ArmModel):
    """Allows only motions that keep the arm's limits and the robot file's clearance."""

    body: CollisionModel

    def __init__(self, robot: FrankaFile, obstacles: Sequence[Obstacle] = ()) -> None:
        self._robot = robot
        self.body = CollisionModel(robot, obstacles)
        self.limits = franka_limits(robot)
        self.has_hand = robot.gripper
        other_kinds = tuple(kind for kind in ACTIONS if kind != robot.actions)
        self.action_kinds = (robot.actions, *other_kinds)
        self._certifier = Certifier(self.body, self.limits, robot.clearance)

    def action_size(self, kind: str) -> int:
        """Return the number of values in one action of this kind, including any gripper."""
        return self._robot.action_size(kind)

    def plan(self, start: Motion, candidates: Array, is_usable: Array, kind: str) -> SafePlan:
        """Choose the first wholly safe candidate, the longest safe prefix, or a shortened step."""
        K, n = candidates.shape[:2]
        steps, was_clipped = follow_actions(start, candidates, kind, self.limits, self.body)
        safe_ticks = np.zeros(K, int)
        self._certifier.checks_left = CHECKS_PER_TICK * max(n, MIN_BUDGET_TICKS)
        for batch in np.split(np.flatnonzero(is_usable), BATCH_SPLITS):
            if len(batch) and safe_ticks.max() < n:
                safe_ticks[batch] = self._certifier.safe_ticks(start, steps[batch])
        best = int(safe_ticks.argmax())
        ticks = int(safe_ticks[best])
        if ticks == 0 and is_usable.any():
            shortened = self._shortened_plan(start, steps[:, 0], is_usable)
            if shortened is not None:
                return shortened
        return SafePlan(best, steps[best, :ticks], was_clipped[best, :ticks])

    def _shortened_plan(
        self, start: Motion, first_steps: Array, is_usable: Array
    ) -> SafePlan | None:
        """Look for one safe step that lies between braking and one of `first_steps` [K, 7]."""
        braking = braking_steps(start.step, self.limits)[0]
        fractions = np.array(SHORTENINGS)[:, None, None]
        steps = (braking + fractions * (first_steps - braking)).reshape(-1, 1, 7)
        tried = np.flatnonzero(np.tile(is_usable, len(SHORTENINGS)))
        self._certifier.checks_left = len(SHORTENINGS) * CHECKS_PER_TICK
        safe = tried[self._certifier.safe_ticks(start, steps[tried]) > 0]
        if not len(safe):
            return None
        return SafePlan(
            candidate=int(safe[0] % len(first_steps)),
            steps=steps[safe[0]],
            was_clipped=np.array([True]),
            is_shortened=True,
        )

    def pose_fault(self, joints: Array) -> str | None:
        """Name a joint that is outside its range, or two things that are too close."""
        ranges = zip(joints, self.limits.low, self.limits.high, strict=True)
        for number, (angle, low, high) in enumerate(ranges, 1):
            if not low - MARGIN / 2 <= angle <= high + MARGIN / 2:
                return f"joint {number} is at {angle:.2f}, outside {low:.2f} to {high:.2f}"
        if self.body.clearances(joints[None])[0] < self._robot.clearance:
            return f"{self.body.nearest(joints)}, under the clearance"
        return None

    def tracking_fault(self, planned: Array, measured: Array) -> str | None:
        """Report an arm that is off its path by more than half of the clearance."""
        distance = self.body.distance_between(planned, measured)
        if distance > self._robot.clearance / 2:
            return f"The arm is {distance * 100:.1f} cm from its certified path."
        return None

    def describe_clearance(self, joints: Array) -> str:
        """Name the two things that are closest to touching."""
        return self.body.nearest(joints)

    def describe_move(self, start: Array, end: Array, gripper: float) -> str:
        """Give the fingertips' travel in centimetres, and the gripper's state."""
        x, y, z = (self.body.tip(end) - self.body.tip(start)) * 100
        text = f"x {x:+.1f}, y {y:+.1f}, z {z:+.1f} cm"
        if self.has_hand:
            text += ", gripper closed" if gripper > 0.5 else ", gripper open"
        return text

    def policy_state(self, state: RobotState, motion: Motion) -> Array:
        """Return the parts of the state that the robot file lists."""
        return franka_state(self._robot, self.body, state, motion)

    def is_at_goal(self, joints: Array) -> bool:
        """Return whether the fingertips are at the robot file's `goal`, if it has one."""
        if self._robot.goal is None:
            return False
        return bool(np.linalg.norm(self.body.tip(joints) - self._robot.goal) < GOAL_TOLERANCE)
