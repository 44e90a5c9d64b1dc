"""The state that a policy is given of a Franka."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlatune.robot.file import Obstacle, RobotFile
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.paths import Motion
from vlatune.spec import Array

REACHED = 0.02  # metres from the tip to a goal


class RobotState(NamedTuple):
    """What the arm reports."""

    clock_s: float  # its own
    joints: Array
    velocities: Array
    gripper: float  # 0 open, 1 closed


def state_of(robot: RobotFile, body: CollisionModel, reading: RobotState, motion: Motion) -> Array:
    parts = {
        "joints": lambda: reading.joints,
        "velocities": lambda: reading.velocities,
        "pose": lambda: np.append(body.tip(reading.joints), body.hand_rotation(reading.joints)),
        "gripper": lambda: np.array([reading.gripper]),
        "reach": lambda: reach_state(body, motion, np.array(robot.goal), robot.obstacles),
    }
    return np.concatenate([parts[name]() for name in robot.state])


def reach_state(
    body: CollisionModel, motion: Motion, goal: Array, obstacles: Sequence[Obstacle]
) -> Array:
    """The target and its step; from the tip, the goal and the last sphere; that sphere's radius."""
    tip, spheres = body.tip(motion.target), [one for one in obstacles if one.radius]
    ball = np.append(spheres[-1].center - tip, spheres[-1].radius or 0) if spheres else np.zeros(4)
    return np.concatenate([*motion, goal - tip, ball])
