"""A robot file, against what the arm can reach."""

import numpy as np
import pytest

import vlatune
from vlatune.robot import file
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.limits import JointLimits

ROBOT = vlatune.RobotFile.read("franka-reach")
OPEN = {"low": [-2, -2, -2], "high": [2, 2, 2]}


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
    low, high, *_ = JointLimits.of(ROBOT)
    body = CollisionModel(ROBOT)
    tips = [body.tip(pose) for pose in np.random.default_rng(0).uniform(low, high, (3000, 7))]
    furthest = np.linalg.norm(np.subtract(tips, file.SHOULDER), axis=1).max()
    assert file.REACH - 0.02 < furthest < file.REACH


def test_thresholds_join_a_runs_identity_only_where_they_differ_from_what_it_always_had():
    keys = ["model", "rate_hz", "home", "workspace", "gripper", "state", "trial_s", "goal"]
    assert list(ROBOT.identity()) == [f"robot's {key}" for key in keys]
    assert changed(collision_torque=20, collision_force=[30] * 6).identity() == ROBOT.identity()
    assert changed(collision_force=10).identity() != ROBOT.identity()
