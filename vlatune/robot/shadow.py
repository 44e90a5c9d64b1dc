"""The safety layer of a shadow run, in which the policy sees the real robot but nothing moves.

A tick is one control step. `candidates` is [candidate chunks, ticks, action dimensions].
"""

from collections.abc import Callable

from vlatune.arrays import Array
from vlatune.robot.file import RobotFile
from vlatune.robot.safety import SafetyLayer


class ShadowLayer(SafetyLayer):
    """Reports what each chunk would do. On every tick, its caller resets `motion` to the arm's."""

    def __init__(self, robot: RobotFile, joints: Array, report: Callable[[str], None]) -> None:
        super().__init__(robot, joints)
        self._report = report

    def choose(self, candidates: Array, kind: str | None = None) -> tuple[int, int]:
        """Choose as usual, and report where the chosen chunk would end."""
        best, ticks = super().choose(candidates, kind)
        end, gripper = self.plan_end()
        move = self.arm.describe_move(self.motion.target, end, gripper)
        self._report(
            f"The arm would move by {move}; {ticks} of {candidates.shape[1]} ticks "
            "pass the safety layer"
        )
        return best, ticks
