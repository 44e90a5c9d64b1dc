"""Draw random franka-reach scenes that the planner can solve. Lengths are in metres.

A tick is one control step.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from vlatune.arrays import Array
from vlatune.envs.reach import planner
from vlatune.errors import InputError
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.file import FrankaFile
from vlatune.robot.franka.limits import franka_limits
from vlatune.robot.franka.surroundings import Obstacle
from vlatune.robot.motion import JointLimits, Motion

TURNTABLE_CENTER = np.array([0.5, 0, 0.15])
TURNTABLE_RADIUS = 0.15
TURNTABLE_RPM = 5
MAX_DRAWS = 500


class ReachScene(NamedTuple):
    """An episode's start, goal and obstacles, and the planner's solution."""

    start: Array  # joint angles [7]
    goal: Array  # [3], at tick 0
    obstacles: tuple[Obstacle, ...]  # besides the robot file's
    turn: float  # radians per tick that the goal turns about the turntable's center
    path: Array  # the planner's joint targets [n, 7]

    def goal_at(self, tick: int) -> Array:
        """Return the goal's position [3] at `tick`."""
        return _turned(self.goal, self.turn * tick)


def draw_scene(robot: FrankaFile, task: str, generator: np.random.Generator) -> ReachScene:
    """Draw scenes for `task` until the planner solves one, and return that."""
    limits = franka_limits(robot)
    empty_body = _body_without_extra_obstacles(robot.model_dump_json())
    min_distance = 0.5 if task == "obstacle" else 0.2
    for _ in range(MAX_DRAWS):
        start = planner.posture(_random_point(generator)) + generator.normal(0, 0.05, 7)
        goal = _random_point(generator)
        turn = 0.0
        if task == "turntable":
            on_rim = TURNTABLE_CENTER + np.array([TURNTABLE_RADIUS, 0, 0])
            goal = _turned(on_rim, generator.uniform(0, math.tau))
            turn = TURNTABLE_RPM / 60 * math.tau * limits.dt
        if np.linalg.norm(empty_body.tip(start) - goal) < min_distance:
            continue
        end_poses = np.array([start, planner.posture(goal)])
        body = empty_body
        obstacles: tuple[Obstacle, ...] = ()
        if task == "obstacle":
            halfway = empty_body.tip(end_poses.mean(axis=0)).tolist()
            obstacles = (Obstacle(center=halfway, radius=generator.uniform(0.04, 0.08)),)
            body = CollisionModel(robot, obstacles)
        if body.clearances(end_poses).min() < max(planner.CLEARANCE, 2 * robot.clearance):
            continue
        scene = ReachScene(start=start, goal=goal, obstacles=obstacles, turn=turn, path=start[None])
        solved = _with_planned_path(scene, body, limits)
        if solved is not None:
            return solved
    raise InputError(f"The robot file's workspace and obstacles leave no room for the {task} task.")


def _with_planned_path(
    scene: ReachScene, body: CollisionModel, limits: JointLimits
) -> ReachScene | None:
    """Return `scene` with the planner's path, or None if there is no path.

    A moving goal takes three passes. Each aims where the goal would be when the previous path ends.
    """
    passes = 3 if scene.turn else 1
    for _ in range(passes):
        goal = scene.goal_at(len(scene.path))
        path = planner.plan(body, limits, Motion.at_rest(scene.start), goal)
        if path is None:
            return None
        scene = scene._replace(path=path)
    return scene


def _random_point(generator: np.random.Generator) -> Array:
    """Draw a point [3] in front of the arm and within its reach."""
    radius, angle, height = generator.uniform((0.35, -1, 0.12), (0.65, 1, 0.5))
    return np.array([radius * math.cos(angle), radius * math.sin(angle), height])


def _turned(point: Array, angle: float) -> Array:
    """Rotate `point` [3] about the turntable's vertical axis."""
    x, y, z = point - TURNTABLE_CENTER
    cos = math.cos(angle)
    sin = math.sin(angle)
    return TURNTABLE_CENTER + np.array([cos * x - sin * y, sin * x + cos * y, z])


@functools.cache
def _body_without_extra_obstacles(robot_json: str) -> CollisionModel:
    """Build a robot file's collision model once. The file is passed as JSON, which is hashable."""
    return CollisionModel(FrankaFile.model_validate_json(robot_json))
