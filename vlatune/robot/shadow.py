"""The safety layer of a run that moves nothing."""

from collections.abc import Callable

from vlatune.robot.file import RobotFile
from vlatune.robot.safety import SafetyLayer
from vlatune.spec import Array


class Shadow(SafetyLayer):
    """It says what each chunk would do. Its caller keeps its `motion` where the arm stands."""

    def __init__(self, robot: RobotFile, joints: Array, say: Callable[[str], None]) -> None:
        super().__init__(robot, joints)
        self._say = say

    def choose(self, candidates: Array, kind: str | None = None) -> tuple[int, int]:
        best, ticks = super().choose(candidates, kind)
        joints, closure = self.plan_end()
        x, y, z = (self.body.tip(joints) - self.body.tip(self.motion.target)) * 100
        hand = f", gripper {'closed' if closure > 0.5 else 'open'}" * self.robot.gripper
        self._say(
            f"It would move by x {x:+.1f}, y {y:+.1f}, z {z:+.1f} cm{hand}; "
            f"{ticks} of {candidates.shape[1]} ticks are safe"
        )
        return best, ticks
