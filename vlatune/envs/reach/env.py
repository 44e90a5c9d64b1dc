"""franka-reach: bring the fingertips within 2 cm of a goal, in 1.5 times the planner's time.

MuJoCo gives the kinematics and the collisions. The arm follows its targets exactly.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlatune.envs.base import Environment, EnvSpec, Episode, NamedEnv, Step
from vlatune.envs.reach import planner
from vlatune.envs.real_robot import spec_for
from vlatune.errors import InputError
from vlatune.plugins import require_package
from vlatune.robot.file import Obstacle, RobotFile
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.limits import JointLimits
from vlatune.robot.paths import Motion
from vlatune.robot.safety import SafetyLayer
from vlatune.robot.state import REACHED, reach_state
from vlatune.spec import Array

TASKS = ("free", "obstacle", "turntable")
TIME_ALLOWED = 1.5  # times the planner's
NEAR = 0.05  # metres: a miss by less is told apart
TABLE_CENTRE, TABLE_RADIUS, TABLE_RPM = np.array([0.5, 0, 0.15]), 0.15, 5
MOST_DRAWS = 500


class ReachScene(NamedTuple):
    start: Array  # joints
    goal: Array  # at first
    obstacles: tuple[Obstacle, ...]  # besides the robot file's
    turn: float  # radians a tick, of the goal about the turntable's centre
    path: Array  # the planner's targets

    def goal_at(self, tick: int) -> Array:
        (x, y, z), angle = self.goal - TABLE_CENTRE, self.turn * tick
        cos, sin = math.cos(angle), math.sin(angle)
        return TABLE_CENTRE + np.array([cos * x - sin * y, sin * x + cos * y, z])


def draw_scene(robot: RobotFile, task: str, generator: np.random.Generator) -> ReachScene:
    """One that the planner solves."""

    def anywhere() -> Array:
        out, angle, up = generator.uniform((0.35, -1, 0.12), (0.65, 1, 0.5))
        return np.array([out * math.cos(angle), out * math.sin(angle), up])

    limits, bare = JointLimits.of(robot), _bare_body(robot.model_dump_json())
    for _ in range(MOST_DRAWS):
        start = planner.posture(anywhere()) + generator.normal(0, 0.05, 7)
        scene = ReachScene(start, anywhere(), (), 0.0, start[None])
        if task == "turntable":
            on_rim = TABLE_CENTRE + np.array([TABLE_RADIUS, 0, 0])
            goal = scene._replace(goal=on_rim, turn=generator.uniform(0, math.tau)).goal_at(1)
            scene = scene._replace(goal=goal, turn=TABLE_RPM / 60 * math.tau * limits.dt)
        if np.linalg.norm(bare.tip(start) - scene.goal) < (0.5 if task == "obstacle" else 0.2):
            continue
        body, ends = bare, np.array([start, planner.posture(scene.goal)])
        if task == "obstacle":
            centre, radius = bare.tip(ends.mean(axis=0)).tolist(), generator.uniform(0.04, 0.08)
            scene = scene._replace(obstacles=(Obstacle(center=centre, radius=radius),))
            body = CollisionModel(robot, scene.obstacles)
        if body.clearances(ends).min() < max(planner.CLEARANCE, 2 * robot.clearance):
            continue
        path: Array | None = scene.path
        for _ in range(3 if scene.turn else 1):  # aim where the goal will be by then
            if path is not None:
                path = planner.plan(
                    body, limits, Motion(start, np.zeros(7)), scene.goal_at(len(path))
                )
        if path is not None:
            return scene._replace(path=path)
    raise InputError(f"The robot file's workspace and obstacles leave no room for the {task} task.")


class Reach(Environment):
    def __init__(self, spec: EnvSpec, robot: RobotFile, is_guarded: bool) -> None:
        self.spec, self.robot, self._is_guarded = spec, robot, is_guarded

    def reset(self, episode: Episode, cameras: Sequence[str]) -> Step:
        generator = np.random.default_rng([zlib.crc32(episode.task.encode()), episode.start])
        self.scene = scene = draw_scene(self.robot, episode.task, generator)
        self._layer = SafetyLayer(self.robot, scene.start, scene.obstacles)
        self.safety_filter = self._layer if self._is_guarded else None
        self._motion, self._tick, self._travel = self._layer.motion, 0, 0.0
        self._first_gap = np.linalg.norm(self._layer.body.tip(scene.start) - scene.goal)
        self._ending = "ran out of time"
        return Step(self._state())

    def step(self, action: Array, cameras: Sequence[str]) -> Step:
        body, limits, target = self._layer.body, self._layer.limits, action.astype(np.float64)
        self._motion = Motion(target, step := target - self._motion.target)
        self._tick += 1
        self._travel += math.hypot(*step)
        joints = target - step / 2
        gap = np.linalg.norm(body.tip(joints) - self.scene.goal_at(self._tick))
        has_collided = body.clearances(joints[None])[0] < 0
        is_late = self._tick >= min(TIME_ALLOWED * len(self.scene.path) // 1, self.spec.max_steps)
        if has_collided or (np.abs(step) > limits.step / self.robot.speed).any():
            self._ending = "collided" if has_collided else "went too fast"
            return Step(self._state(), failure=True)
        self._ending = (
            "reached" if gap < REACHED else "missed narrowly" if gap < NEAR else "fell short"
        )
        if self._layer.tallies["stops"] and self._ending != "reached":
            self._ending = "was stopped"
        reward = 1.0 if gap < REACHED else float(1 - gap / self._first_gap)
        return Step(self._state(), reward, bool(gap < REACHED), is_late)

    def tallies(self) -> dict[str, float]:
        found: dict[str, float] = {f"episodes that {self._ending}": 1}
        if self._ending == "reached":
            planned = planner.length(np.vstack([self.scene.start, self.scene.path]))
            found |= {"travel": self._travel, "planner's travel": planned}
        return found

    def _state(self) -> Array:
        goal, obstacles = (
            self.scene.goal_at(self._tick),
            (*self.robot.obstacles, *self.scene.obstacles),
        )
        return reach_state(self._layer.body, self._motion, goal, obstacles)


def reach_env(file: str | None, is_guarded: bool) -> NamedEnv:
    require_package("mujoco", "franka-reach", "franka")
    robot = RobotFile.read(file or "franka-reach")
    if (robot.actions, robot.gripper, robot.state) != ("joint_position", False, ("reach",)):
        raise InputError(
            f'{file}: franka-reach needs actions = "joint_position", gripper = false and '
            'state = ["reach"].'
        )
    steps = math.ceil(robot.rate_hz * 2 / robot.speed)  # past what any scene allows
    spec = spec_for(robot, max_steps=steps, tasks=TASKS, lanes=64, packages=("mujoco",))
    identity = robot.identity() | {"safety": "on" if is_guarded else "off"}
    make = functools.partial(Reach, spec, robot, is_guarded)
    return NamedEnv("franka-reach", spec, make, identity, robot_facts=robot.facts())


@functools.cache
def _bare_body(robot: str) -> CollisionModel:
    return CollisionModel(RobotFile.model_validate_json(robot))
