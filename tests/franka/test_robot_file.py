"""A robot file, against what the arm can reach."""

import numpy as np
import pytest

import vlatune
from vlatune.envs.registry import find_env
from vlatune.robot.franka import surroundings
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.limits import franka_limits

ROBOT = vlatune.RobotFile.read("franka-reach")
OPEN = {"low": [-2, -2, -2], "high": [2, 2, 2]}

pytestmark = pytest.mark.unit


def changed(**keys):
    return vlatune.RobotFile.parse(ROBOT.model_dump() | keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"floor": -2}, "2 m below the base.*in metres"),
        ({"floor": -1}, "1 m below the base"),
        ({"obstacles": [{"center": [0.5, 0, 10], "radius": 0.1}]}, "obstacle 1 .* 9.6 m away"),
        ({"obstacles": [{"center": [2, 0, 0], "size": [0.1, 4, 1]}]}, "obstacle 1 "),
        ({"workspace": {"low": [0, -0.7, 0], "high": [8.5, 0.7, 0.9]}}, "a side at 8.5 m"),
        ({"workspace": {"low": [1, -1, 0], "high": [2, 1, 1]}}, "all of it is beyond"),
        ({"goal": [-0.4, 0, 0.3]}, "outside the workspace"),
        ({"goal": [0.85, 0.7, 0.3]}, "beyond the arm's reach"),
        ({"goal": [0.4, 0, 0.1], "floor": 0.15}, "below the floor"),
        ({"obstacles": [{"name": "a vase", "center": [0.45, 0.2, 0.3], "radius": 0.1}]}, "a vase"),
        ({"collision_torque": [10, 10]}, "one number or 7"),
        ({"collision_torque": 0}, "greater than 0"),
        ({"collision_force": 3000}, "less than or equal to 200"),
        ({"collision_force": True}, "valid number"),
    ],
)
def test_what_cannot_be_meant_is_refused(keys, message):
    with pytest.raises(vlatune.InputError, match=message):
        changed(**keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"floor": -0.8},  # under a pedestal
        {"workspace": OPEN},
        {"obstacles": [{"center": [-1.3, 0, 1], "size": [0.1, 6, 3]}]},  # a wall
        {"obstacles": [{"center": [2, 2, 0], "size": [5, 0.1, 0.1], "yaw": 0.785}]},  # its near end
    ],
)
def test_real_surroundings_are_accepted(keys):
    assert changed(**keys) != ROBOT


def test_the_stated_reach_is_the_arms():
    limits = franka_limits(ROBOT)
    body = CollisionModel(ROBOT)
    poses = np.random.default_rng(0).uniform(limits.low, limits.high, (3000, 7))
    tips = [body.tip(pose) for pose in poses]
    furthest = np.linalg.norm(np.subtract(tips, surroundings.SHOULDER), axis=1).max()
    assert surroundings.REACH - 0.02 < furthest < surroundings.REACH


def test_thresholds_join_a_runs_identity_only_where_they_differ_from_what_it_always_had():
    keys = ["model", "rate_hz", "home", "workspace", "gripper", "state", "trial_s", "goal"]
    assert ROBOT.identity().keys() == {f"robot's {key}" for key in keys}
    assert changed(collision_torque=20, collision_force=[30] * 6).identity() == ROBOT.identity()
    assert changed(collision_force=10).identity() != ROBOT.identity()


def test_a_robot_file_can_be_constructed_from_its_keys():
    robot = vlatune.RobotFile(**ROBOT.model_dump())
    assert robot == ROBOT
    assert isinstance(robot, vlatune.RobotFile)


def test_env_robot_and_env_franka_give_a_franka_the_same_protocol():
    general = find_env("robot", robot="droid", sim=True)
    assert general.protocol() == find_env("franka", robot="droid", sim=True).protocol()
