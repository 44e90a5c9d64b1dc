"""franka-reach: bring the fingertips within 2 cm of a goal, in 1.5 times the planner's time.

MuJoCo gives the kinematics and the collisions. The arm follows its targets exactly.
"""

import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from vlatune.arrays import Array
from vlatune.envs.base import Environment, EnvSpec, Episode, NamedEnv, Step
from vlatune.envs.reach import planner
from vlatune.envs.reach.scene import draw_scene
from vlatune.envs.real_robot import robot_spec
from vlatune.errors import InputError
from vlatune.plugins import require_package
from vlatune.robot.file import RobotFile
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.file import FrankaFile
from vlatune.robot.franka.state import GOAL_TOLERANCE, reach_state
from vlatune.robot.motion import Motion
from vlatune.robot.safety import SafetyLayer

TASKS = ("free", "obstacle", "turntable")
TIME_ALLOWED = 1.5  # times the planner's time
NARROW_MISS = 0.05  # metres: a failure that ends closer to the goal is counted separately


class Reach(Environment):
    """A Franka that takes joint targets [7], one per tick (control step).

    The state [21] is the targets [7], their last change [7], the goal relative to the fingertips
    [3], and a spherical obstacle's relative center and radius [4].
    """

    def __init__(self, spec: EnvSpec, robot: FrankaFile, use_safety_layer: bool) -> None:
        self.spec = spec
        self.robot = robot
        self._use_safety_layer = use_safety_layer

    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        """Draw the episode's scene, and put the arm at its start."""
        generator = np.random.default_rng([zlib.crc32(episode.task.encode()), episode.start])
        self.scene = draw_scene(self.robot, episode.task, generator)
        self._layer = SafetyLayer(self.robot, self.scene.start, self.scene.obstacles)
        self.safety_filter = self._layer if self._use_safety_layer else None
        self._body: CollisionModel = self._layer.body
        self._motion = self._layer.motion
        self._tick = 0
        self._max_ticks = min(int(TIME_ALLOWED * len(self.scene.path)), self.spec.max_steps)
        self._travel = 0.0  # in joint space
        self._start_distance = np.linalg.norm(self._body.tip(self.scene.start) - self.scene.goal)
        self._ending = "ran out of time"
        return Step(self._state())

    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        """Move to the next target. A collision, or exceeding the rated speed, is a failure."""
        target = action.astype(np.float64)
        step = target - self._motion.target
        self._motion = Motion(target, step)
        self._tick += 1
        self._travel += math.hypot(*step)
        joints = target - step / 2  # the arm trails its targets by half a tick
        distance = np.linalg.norm(self._body.tip(joints) - self.scene.goal_at(self._tick))
        has_collided = self._body.clearances(joints[None])[0] < 0
        rated_step = self._layer.limits.max_step / self.robot.speed
        if has_collided or (np.abs(step) > rated_step).any():
            self._ending = "collided" if has_collided else "went too fast"
            return Step(self._state(), failure=True)
        has_reached = bool(distance < GOAL_TOLERANCE)
        if has_reached:
            self._ending = "reached"
        elif self._layer.tallies["stops"]:
            self._ending = "was stopped"
        elif distance < NARROW_MISS:
            self._ending = "missed narrowly"
        else:
            self._ending = "fell short"
        return Step(
            state=self._state(),
            reward=1.0 if has_reached else float(1 - distance / self._start_distance),
            success=has_reached,
            failure=self._tick >= self._max_ticks,
        )

    def tallies(self) -> dict[str, float]:
        """Count how the episode ended. For a success, add its path length and the planner's."""
        counters: dict[str, float] = {f"episodes that {self._ending}": 1}
        if self._ending == "reached":
            planned_path = np.vstack([self.scene.start, self.scene.path])
            counters["travel"] = self._travel
            counters["planner's travel"] = planner.path_length(planned_path)
        return counters

    def _state(self) -> Array:
        obstacles = self.robot.obstacles + self.scene.obstacles
        return reach_state(self._body, self._motion, self.scene.goal_at(self._tick), obstacles)


def reach_env(path: str | None, use_safety_layer: bool) -> NamedEnv:
    """Describe franka-reach for the robot file at `path`, or for the one that ships."""
    require_package("mujoco", "franka-reach", "franka")
    robot = RobotFile.read(path or "franka-reach")
    if (
        not isinstance(robot, FrankaFile)
        or robot.actions != "joint_position"
        or robot.gripper
        or robot.state != ("reach",)
    ):
        raise InputError(
            f'{path}: franka-reach needs a Franka with actions = "joint_position", gripper = false '
            'and state = ["reach"].'
        )
    max_steps = math.ceil(robot.rate_hz * 2 / robot.speed)  # more than any scene allows
    spec = robot_spec(robot, max_steps=max_steps, tasks=TASKS, lanes=64, packages=("mujoco",))
    return NamedEnv(
        name="franka-reach",
        spec=spec,
        make=functools.partial(Reach, spec, robot, use_safety_layer),
        identity=robot.identity() | {"safety": "on" if use_safety_layer else "off"},
        robot_facts=robot.facts(),
    )
