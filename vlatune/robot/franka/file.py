"""A Franka's robot file. docs/franka.md lists the keys.

A robot file is the TOML file that describes an arm, its cameras and its tasks. A card is a TOML
file that describes a checkpoint.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from vlatune.actions import ActionSpace
from vlatune.config import one_of
from vlatune.errors import InputError
from vlatune.plugins import require_package
from vlatune.robot.base import Robot
from vlatune.robot.file import RobotFile, format_per_joint
from vlatune.robot.franka.surroundings import (
    REACH,
    SHOULDER,
    UNITS_HINT,
    Coordinate,
    Obstacle,
    Point,
    Workspace,
)
from vlatune.robot.model import ArmModel

# The meaning of each kind of action, without the gripper. A policy's card must state the same.
ACTIONS = {
    "joint_position": "7 joint positions",
    "joint_velocity": "7 joint velocities",
    "droid": "7 joint velocities as fractions of the limit",
    "cartesian_delta": "change in the hand's position and rotation vector, in the base frame",
}
GRIPPER = ", then gripper (0 open, 1 closed)"
STATE_SIZES = {"joints": 7, "velocities": 7, "pose": 6, "gripper": 1, "reach": 21}

# Anything further away than these protects nothing, so its unit or decimal point is wrong.
MAX_FLOOR_DEPTH = 1.0  # metres below the base, which allows for a pedestal
MAX_OBSTACLE_DISTANCE = 1.5  # metres from the shoulder, which allows for a wall just out of reach

Torque = Annotated[float, Field(gt=0, le=100, strict=True)]
Force = Annotated[float, Field(gt=0, le=200, strict=True)]
Angle = Annotated[float, Field(strict=True)]
StatePart = Annotated[str, one_of("part of the state", STATE_SIZES)]


def _one_or_each(count: int) -> BeforeValidator:
    """Accept `count` numbers, or one number that stands for all of them."""

    def expand(value: Any) -> Any:
        values = value if isinstance(value, list | tuple) else [value] * count
        if len(values) != count:
            raise ValueError(f"give one number or {count}, not {len(values)}.")
        return values

    return BeforeValidator(expand)


class FrankaFile(RobotFile):
    """A Franka and its surroundings, in metres and radians in the frame of its base."""

    env_name: ClassVar[str] = "franka"

    address: str | None = None  # the arm's IP address
    model: Annotated[str, one_of("model", ("fr3", "panda"))]
    home: Annotated[tuple[Angle, ...], Field(min_length=7, max_length=7)]
    workspace: Workspace
    actions: Annotated[str, one_of("actions", ACTIONS)] = "joint_position"
    gripper: bool = True  # whether an action ends in the gripper's closure
    state: tuple[StatePart, ...] = Field(("joints", "gripper"), min_length=1)
    speed: float = Field(0.25, gt=0, le=0.9, strict=True)  # a fraction of the arm's limits
    clearance: float = Field(0.02, ge=0.005, le=0.2, strict=True)
    floor: Coordinate = 0.0
    obstacles: tuple[Obstacle, ...] = Field((), max_length=100)
    # The arm stops itself, in a "reflex", above these thresholds. The defaults are franky's.
    collision_torque: Annotated[tuple[Torque, ...], _one_or_each(7)] = (20.0,) * 7  # Nm per joint
    collision_force: Annotated[tuple[Force, ...], _one_or_each(6)] = (30.0,) * 6  # 3 in N, 3 in Nm
    goal: Point | None = None  # for the franka-reach policy
    realtime: bool = True  # refuse a kernel that cannot keep libfranka's 1 kHz

    @model_validator(mode="after")
    def _state_can_be_read(self) -> Self:
        if "gripper" in self.state and not self.gripper:
            raise ValueError("`state` has the gripper, and `gripper` is false. List its parts.")
        return self

    @model_validator(mode="after")
    def _surroundings_are_near_the_arm(self) -> Self:
        if self.floor <= -MAX_FLOOR_DEPTH:
            raise ValueError(
                f"floor = {self.floor:g} is {-self.floor:g} m below the base, beyond the arm's "
                f"reach, so it would protect nothing. {UNITS_HINT} If no table is there, give the "
                "lowest height that the arm may go to."
            )
        for number, obstacle in enumerate(self.obstacles, 1):
            distance = obstacle.distance_to(SHOULDER)
            if distance > MAX_OBSTACLE_DISTANCE:
                raise ValueError(
                    f"obstacle {number} ({obstacle.name}) is {distance:.1f} m away, far beyond the "
                    f"arm's reach of {REACH} m. {UNITS_HINT} Correct it, or leave it out."
                )
        return self

    @model_validator(mode="after")
    def _goal_can_be_reached(self) -> Self:
        if self.goal is not None and (fault := self._goal_fault(self.goal)):
            raise ValueError(f"goal = {list(self.goal)} is {fault}. Move it. {UNITS_HINT}")
        return self

    def _goal_fault(self, goal: Point) -> str | None:
        """Return the reason why the fingertips cannot go to `goal`, or None if they can."""
        if self.workspace.distance_to(goal) > 0:
            return "outside the workspace"
        if math.dist(goal, SHOULDER) > REACH:
            return f"beyond the arm's reach of {REACH} m"
        _, _, height = goal
        if height < self.floor:
            return "below the floor"
        for obstacle in self.obstacles:
            if obstacle.distance_to(goal) == 0:
                return f"inside {obstacle.name}"
        return None

    def action_size(self, kind: str) -> int:
        """Return the number of values in one action of this kind, including any gripper."""
        size = 6 if kind == "cartesian_delta" else 7
        return size + 1 if self.gripper else size

    @property
    def action_dim(self) -> int:
        """The number of values in one of the policy's actions."""
        return self.action_size(self.actions)

    @property
    def action_meaning(self) -> str:
        """The words with which a policy's card must describe its actions."""
        meaning = ACTIONS[self.actions]
        return meaning + GRIPPER if self.gripper else meaning

    @property
    def action_space(self) -> ActionSpace:
        """The actions that the `actions` and `gripper` keys describe."""
        return ActionSpace(
            action_dim=self.action_dim,
            action_meaning=self.action_meaning,
            action_kind="position" if self.actions == "joint_position" else "delta",
            rate_hz=self.rate_hz,
            gripper=(self.action_dim - 1,) if self.gripper else (),
        )

    @property
    def state_dim(self) -> int:
        """The total size of the parts that the `state` key lists."""
        return sum(STATE_SIZES[part] for part in self.state)

    @property
    def safeguards(self) -> str:
        """The arm's collision thresholds and the height of the floor."""
        return (
            f"The collision thresholds are {format_per_joint(self.collision_torque)} Nm and "
            f"{format_per_joint(self.collision_force)} N, and the floor is at "
            f"{self.floor * 100:g} cm."
        )

    @property
    def arming_question(self) -> str:
        """The question whose answer lets the arm move. It warns that the gripper will open."""
        return f"{self.safeguards} Enter: arm the robot, open its gripper and move it home."

    def arm_model(self, obstacles: Sequence[Obstacle] = ()) -> ArmModel:
        """Build the joint limits and the collision model, with any further `obstacles`."""
        from vlatune.robot.franka.model import FrankaModel  # it imports this module

        return FrankaModel(self, obstacles)

    def make_robot(self, use_sim: bool) -> Robot:
        """Construct the driver for the arm at `address`, or for franky-sim if `use_sim`."""
        from vlatune.robot.franka.arm import FrankaArm  # only the control process loads franky

        return FrankaArm(self, use_sim)

    def check_runnable(self, use_sim: bool) -> None:
        """Require an address or a simulator, and a goal if the policy observes one."""
        if use_sim and self.model != "fr3":
            raise InputError('franky-sim is an FR3, so --sim needs model = "fr3".')
        if not use_sim and self.address is None:
            raise InputError(
                "The file has no `address`, and there is no default. Add it, or --sim."
            )
        if "reach" in self.state and self.goal is None:
            raise InputError('The state "reach" needs a `goal`.')

    def require_packages(self) -> None:
        """Require franky, the library that talks to the arm."""
        require_package("franky-control", "A Franka", "franka")

    def identity(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults, except how to connect."""
        return self._identity_without("address", "realtime")

    def facts(self) -> dict[str, Any]:
        """Return the keys that affect the arm's motion. An obstacle's name does not."""
        facts = self._facts_without("address", "realtime", "goal")
        for obstacle in facts["obstacles"]:
            del obstacle["name"]
        return facts
