"""What the driver and the control process tell each other."""

from collections.abc import Mapping
from typing import NamedTuple

from vlatune.control.setting import Setting
from vlatune.robot.file import RobotFile
from vlatune.spec import Array, PolicySpec

BEATS_A_TICK = 4  # of the driver's heart
TICK_SHARE_WITH_NO_DELAY = 0.3  # within which a chunk must then come, to run on the same tick


class RobotSetup(NamedTuple):
    robot: RobotFile
    policy: PolicySpec
    cameras: Mapping[str, str]  # the policy's name for each, and the robot file's
    is_rehearsal: bool = False
    trace: str | None = None  # a file that gets a line for each command


class Trial(NamedTuple):
    setting: Setting
    episode: tuple[int, str, int]  # as a scheduler takes it
    prompt: str
    is_shadow: bool = False


class TrialOutcome(NamedTuple):
    ending: str
    is_fault: bool  # a watchdog or a reflex ended it
    targets: Array  # [ticks, 7 or 8], as sent
    replans: int
    tallies: dict[str, float]
