"""Build the state vector that a policy observes of a Franka."""

from collections.abc import Sequence

import numpy as np

from vlatune.arrays import Array
from vlatune.robot.base import RobotState
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.file import FrankaFile
from vlatune.robot.franka.surroundings import Obstacle
from vlatune.robot.motion import Motion

GOAL_TOLERANCE = 0.02  # metres from the fingertips, within which a goal counts as reached


def franka_state(
    robot: FrankaFile, body: CollisionModel, state: RobotState, motion: Motion
) -> Array:
    """Concatenate the parts that the robot file's `state` key lists."""
    parts = {
        "joints": lambda: state.joints,
        "velocities": lambda: np.asarray(state.velocities),
        "pose": lambda: np.append(body.tip(state.joints), body.hand_rotation(state.joints)),
        "gripper": lambda: np.array([state.gripper]),
        "reach": lambda: reach_state(body, motion, np.array(robot.goal), robot.obstacles),
    }
    return np.concatenate([parts[name]() for name in robot.state])


def reach_state(
    body: CollisionModel, motion: Motion, goal: Array, obstacles: Sequence[Obstacle]
) -> Array:
    """Return franka-reach's state [21].

    It holds the joint targets [7], their last step [7], the goal relative to the fingertips [3],
    and the last spherical obstacle's relative center and radius [4], or zeros if there is none.
    """
    tip = body.tip(motion.target)
    spheres = [obstacle for obstacle in obstacles if obstacle.radius]
    sphere = np.zeros(4)
    if spheres:
        sphere = np.append(spheres[-1].center - tip, spheres[-1].radius or 0)
    return np.concatenate([motion.target, motion.step, goal - tip, sphere])
