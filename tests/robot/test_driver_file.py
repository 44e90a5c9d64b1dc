"""A robot file that names a user's own driver."""

import shutil
from pathlib import Path

import pytest
import tomli_w

import vlatune
from vlatune.envs.registry import find_env

pytestmark = pytest.mark.unit

DRIVER = """
from vlatune.robot.base import Joint, Robot

class Arm(Robot):
    connection_options = ("port",)

    def __init__(self, port="a", gain=1):
        self.joints = {joints}

    def connect(self):
        self.joints = [Joint("other", 0, 1)]

    def read(self): ...
    def send(self, command): ...
    def stop(self): ...
"""
JOINTS = '[Joint("pan", -1, 1), Joint("jaw", 0, 100, is_gripper=True)]'
KEYS = {"driver": "arm.py:Arm", "rate_hz": 30, "home": [0, 50], "max_speed": 60}


def describe(joints=JOINTS, env="robot", sim=None, **keys):
    """Write a driver and its robot file into a subfolder, and return their environment."""
    Path("lab").mkdir(exist_ok=True)
    Path("lab/arm.py").write_text(DRIVER.format(joints=joints))
    values = {key: value for key, value in (KEYS | keys).items() if value is not None}
    Path("lab/arm.toml").write_text(tomli_w.dumps(values))
    return find_env(env, robot="lab/arm.toml", sim=sim)


def test_the_driver_states_the_actions_and_the_question_warns_of_collisions():
    env = describe()
    assert (env.name, env.spec.state_dim, env.spec.gripper) == ("robot", 2, (1,))
    assert (env.spec.action_meaning, env.spec.action_kind) == ("pan, jaw", "position")
    assert "no collision check without a model of the arm" in env.robot.arming_question
    with pytest.raises(vlatune.InputError, match="only under an operator"):
        vlatune.make_env("robot", robot="lab/arm.toml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sim": True}, "Leave out --sim"),
        ({"env": "franka"}, "Use --env robot"),
        ({"driver": None}, "'driver' is missing"),
        ({"driver": "other.py:Arm"}, "no file .*lab/other.py"),
        ({"driver": "arm.py:Joint"}, "must be a subclass of vlatune.Robot"),
        ({"max_speed": None}, "'max_speed' is missing"),
        ({"max_speed": 0}, "greater than 0"),
        ({"max_speed": float("inf")}, "finite"),
        ({"max_speed": True}, "valid number"),
        ({"max_speed": [1, 2, 3]}, "one for each of the joints: pan, jaw"),
        ({"max_tracking_error": []}, "one for each of the joints"),
        ({"home": [0]}, "one for each of the joints"),
        ({"home": [90, 50]}, "puts pan at 90, outside its range"),
        ({"floor": 0.1}, "Unknown key 'floor'"),
        ({"options": {"prot": "b"}}, "unexpected keyword argument 'prot'"),
        ({"joints": '["pan", "jaw"]'}, "must set `joints`"),
        ({"joints": '[Joint("pan", 0, 1), Joint("pan", 0, 99)]'}, "a name of its own"),
        ({"joints": '[Joint("pan", 1, -1), Joint("jaw", 0, 99)]'}, "the lower one first"),
        ({"joints": '[Joint("pan", 0, float("inf")), Joint("jaw", 0, 99)]'}, "finite numbers"),
    ],
)
def test_a_mistake_is_refused_before_anything_connects(changes, message):
    with pytest.raises(vlatune.InputError, match=message):
        describe(**changes)


def test_joints_that_change_on_connecting_are_refused():
    with pytest.raises(vlatune.InputError, match="`joints` changed"):
        describe().robot.make_robot(use_sim=False).connect()


def test_a_robot_is_known_by_its_code_and_limits_and_not_by_its_folder_or_port():
    first = describe()
    shutil.move("lab", "moved")
    for same in (find_env("robot", robot="moved/arm.toml"), describe(options={"port": "b"})):
        assert (same.protocol(), same.robot_facts) == (first.protocol(), first.robot_facts)
    for other in (
        describe(options={"gain": 2}),
        describe(max_speed=61),
        describe(JOINTS.replace("100", "90")),
    ):
        assert other.protocol() != first.protocol()
        assert other.robot_facts != first.robot_facts
    assert describe(JOINTS + " # edited").protocol() != first.protocol()
