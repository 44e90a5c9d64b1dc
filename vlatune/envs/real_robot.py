"""A real Franka, described as an environment. sweep/trials.py runs its episodes."""

import math
from typing import Any

import numpy as np

from vlatune.control.setting import Setting
from vlatune.envs.base import Environment, EnvSpec, NamedEnv
from vlatune.errors import InputError
from vlatune.robot.file import RobotFile
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.safety import fault_at
from vlatune.spec import PolicySpec

TRIALS = 20  # by default, for each task and cell


def spec_for(robot: RobotFile, **more: Any) -> EnvSpec:
    return EnvSpec(
        robot.state_dim,
        robot.action_dim,
        action_meaning=robot.action_meaning,
        rate_hz=robot.rate_hz,
        action_kind="position" if robot.actions == "joint_position" else "delta",
        gripper=(robot.action_dim - 1,) * robot.gripper,
        **more,
    )


def franka_env(file: str | None, is_rehearsal: bool) -> NamedEnv:
    if file is None:
        raise InputError("A Franka needs --robot FILE. docs/franka.md has one to start from.")
    robot = RobotFile.read(file)
    if is_rehearsal and robot.model != "fr3":
        raise InputError(f'{file}: franky-sim is an FR3, so --sim needs model = "fr3".')
    if not is_rehearsal and robot.address is None:
        raise InputError(f"{file} has no `address`, and there is no default. Add it, or --sim.")
    if "reach" in robot.state and robot.goal is None:
        raise InputError(f'{file}: the state "reach" needs a `goal`.')
    if fault := fault_at(robot, CollisionModel(robot), np.array(robot.home)):
        raise InputError(f"{file}: the arm cannot stand at `home`: {fault}.")
    steps, tasks = math.ceil(robot.trial_s * robot.rate_hz), tuple(robot.tasks) or ("default",)
    spec = spec_for(
        robot, max_steps=steps, tasks=tasks, episodes=TRIALS, cameras=tuple(robot.cameras)
    )
    identity = robot.identity() | {"arm": "franky-sim" if is_rehearsal else "real"}
    return NamedEnv("franka", spec, _cannot_be_made, identity, robot, robot.facts())


def check_robot_fields(policy: PolicySpec) -> None:
    """In a simulator a wrong guess costs an episode. Here it would move a real arm."""
    for key in ("action_meaning", "rate_hz", "state_dim"):
        if getattr(policy, key) is None:
            raise InputError(
                f"A policy that drives a robot must state its {key}, in its card or its spec."
            )


def check_open_loop_time(robot: RobotFile, setting: Setting) -> None:
    """The last action of a chunk runs this long after the observation that it answers."""
    steps = (
        max(*(phase_setting.s for phase_setting in setting.phase_settings), setting.delay)
        + setting.delay
    )
    if (seconds := steps / robot.rate_hz) > robot.max_blind_s:
        raise InputError(
            f"At {setting} the arm would run blind for {seconds:.2f} s, and the robot file's "
            f"max_blind_s is {robot.max_blind_s:g}. Choose a shorter s."
        )


def _cannot_be_made() -> Environment:
    raise InputError("A real arm runs only under an operator: use grid, tune or serve.")
