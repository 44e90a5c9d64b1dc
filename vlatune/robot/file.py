"""A robot file: the arm, its surroundings and its cameras. docs/franka.md lists the keys."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from vlatune.config import StrictModel, one_of, read_toml, shipped_files

ACTIONS = {  # what each kind means, less any gripper; a policy's card must say the same
    "joint_position": "7 joint positions",
    "joint_velocity": "7 joint velocities",
    "droid": "7 joint velocities as fractions of the limit",
    "cartesian_delta": "change in the hand's position and rotation vector, in the base frame",
}
GRIPPER = ", then gripper (0 open, 1 closed)"
STATE_SIZES = {"joints": 7, "velocities": 7, "pose": 6, "gripper": 1, "reach": 21}

SHOULDER = (0.0, 0.0, 0.333)  # where the axes of joints 1 and 2 meet
REACH = 0.95  # metres from there to the fingertips of a stretched arm
# A length past one of these guards nothing, so it is a slip of the unit or the decimal point.
MAX_FLOOR_DEPTH = 1.0  # below the base; the floor under a pedestal is nearer
MAX_OBSTACLE_DISTANCE = 1.5  # from the shoulder; a wall that is just out of reach is nearer
MAX_WORKSPACE_SIDE = 2.0  # from the base
IN_METRES = "Lengths are in metres, from the arm's base."

Metres = Annotated[float, Field(ge=-10, le=10, strict=True)]
Point = tuple[Metres, Metres, Metres]
Length = Annotated[float, Field(gt=0, le=10, strict=True)]
Torque = Annotated[float, Field(gt=0, le=100, strict=True)]
Force = Annotated[float, Field(gt=0, le=200, strict=True)]


def _one_or_each(count: int) -> BeforeValidator:
    """One number stands for all `count` of them."""

    def spread(value: Any) -> Any:
        values = value if isinstance(value, list | tuple) else [value] * count
        if len(values) != count:
            raise ValueError(f"give one number or {count}, not {len(values)}.")
        return values

    return BeforeValidator(spread)


class Obstacle(StrictModel):
    """A box with edges of that `size`, turned by `yaw` about the vertical; or a sphere."""

    name: str = "an obstacle"
    center: Point
    size: tuple[Length, Length, Length] | None = None
    yaw: float = Field(default=0.0, ge=-6.3, le=6.3)
    radius: Length | None = None

    @model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        if (self.size is None) == (self.radius is None):
            raise ValueError("an obstacle needs `size`, for a box, or else `radius`.")
        return self

    def distance_to(self, point: Point) -> float:
        """From its surface; 0 for a point inside it."""
        if self.size is None:
            return max(math.dist(point, self.center) - (self.radius or 0), 0)
        x, y, z = np.subtract(point, self.center)
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        along_edges = np.abs([cos * x + sin * y, cos * y - sin * x, z])
        return math.hypot(*np.maximum(along_edges - np.divide(self.size, 2), 0))


class Workspace(StrictModel):
    """The box that the point between the fingertips stays in."""

    low: Point
    high: Point

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if any(low >= high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("each of `low` must be below its `high`.")
        return self

    @model_validator(mode="after")
    def _is_near_the_arm(self) -> Self:
        if abs(side := max(*self.low, *self.high, key=abs)) > MAX_WORKSPACE_SIDE:
            raise ValueError(
                f"a side at {side:g} m is far beyond the arm's reach of {REACH} m. {IN_METRES} "
                f"To leave a side open, put it {MAX_WORKSPACE_SIDE:g} m away."
            )
        if self.distance_to(SHOULDER) > REACH:
            raise ValueError(f"all of it is beyond the arm's reach of {REACH} m. {IN_METRES}")
        return self

    def distance_to(self, point: Point) -> float:
        """0 for a point inside it."""
        return math.dist(point, np.clip(point, self.low, self.high))


class Camera(StrictModel):
    opencv: Annotated[int, Field(ge=0, strict=True)] | str | None = (
        None  # an index, a device or a stream's address
    )
    realsense: str | None = None  # a serial number
    size: tuple[Annotated[int, Field(gt=0)], Annotated[int, Field(gt=0)]] = (640, 480)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.opencv is None) == (self.realsense is None):
            raise ValueError("a camera needs `opencv` or else `realsense`.")
        return self


class RobotFile(StrictModel):
    """Lengths are in metres and angles in radians, in the base's frame."""

    address: str | None = None
    model: Annotated[str, one_of("model", ("fr3", "panda"))]
    rate_hz: float = Field(ge=5, le=100, strict=True)
    home: Annotated[
        tuple[Annotated[float, Field(strict=True)], ...], Field(min_length=7, max_length=7)
    ]
    workspace: Workspace
    actions: Annotated[str, one_of("actions", ACTIONS)] = "joint_position"
    gripper: bool = True
    state: tuple[Annotated[str, one_of("part of the state", STATE_SIZES)], ...] = Field(
        ("joints", "gripper"), min_length=1
    )
    speed: float = Field(0.25, gt=0, le=0.9, strict=True)  # the share of the arm's limits
    clearance: float = Field(0.02, ge=0.005, le=0.2, strict=True)
    floor: Metres = 0.0
    obstacles: tuple[Obstacle, ...] = Field((), max_length=100)
    # The arm's own reflex trips above these. The defaults are franky's.
    collision_torque: Annotated[tuple[Torque, ...], _one_or_each(7)] = (20.0,) * 7  # Nm, by joint
    collision_force: Annotated[tuple[Force, ...], _one_or_each(6)] = (30.0,) * 6  # N, then Nm
    max_blind_s: float = Field(1.0, gt=0, le=10, strict=True)
    trial_s: float = Field(60.0, gt=0, le=3600, strict=True)
    cameras: dict[str, Camera] = Field(default_factory=dict)
    tasks: dict[str, str] = Field(default_factory=dict)  # each one's prompt
    goal: Point | None = None  # for the reach policy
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
                f"reach, so it would protect nothing. {IN_METRES} If no table is there, give the "
                "lowest height that the arm may go to."
            )
        for number, obstacle in enumerate(self.obstacles, 1):
            if (distance := obstacle.distance_to(SHOULDER)) > MAX_OBSTACLE_DISTANCE:
                raise ValueError(
                    f"obstacle {number} ({obstacle.name}) is {distance:.1f} m away, far beyond the "
                    f"arm's reach of {REACH} m. {IN_METRES} Correct it, or leave it out."
                )
        return self

    @model_validator(mode="after")
    def _goal_can_be_reached(self) -> Self:
        if (goal := self.goal) is None:
            return self
        faults = {
            "outside the workspace": self.workspace.distance_to(goal) > 0,
            f"beyond the arm's reach of {REACH} m": math.dist(goal, SHOULDER) > REACH,
            "below the floor": goal[2] < self.floor,
        }
        faults |= {
            f"inside {one.name}": True for one in self.obstacles if not one.distance_to(goal)
        }
        for fault, applies in faults.items():
            if applies:
                raise ValueError(f"goal = {list(goal)} is {fault}. Move it. {IN_METRES}")
        return self

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """A file, or the name of one that ships."""
        file = shipped_files("robots").get(str(path)) or Path(path).expanduser()
        return cls.parse(read_toml(file), file)

    def identity(self) -> dict[str, Any]:
        """All that an outcome could depend on, for a run's protocol. Sources may be replugged."""
        unimportant = {"address", "realtime", "max_blind_s", "cameras"}
        stated = self.model_dump(mode="json", exclude=unimportant, exclude_defaults=True)
        stated |= {f"{name} size": list(camera.size) for name, camera in self.cameras.items()}
        return {f"robot's {key}": value for key, value in stated.items()}

    def facts(self) -> dict[str, Any]:
        """How the arm moves and what it sees, for a fingerprint. Its task may change."""
        left_out = {"address", "realtime", "max_blind_s", "cameras", "tasks", "goal", "trial_s"}
        facts = self.model_dump(mode="json", exclude=left_out, exclude_none=True)
        for obstacle in facts["obstacles"]:
            del obstacle["name"]
        for name, camera in self.cameras.items():
            facts[f"{name} size"] = list(camera.size)
            if camera.realsense:  # unlike an OpenCV index, it survives being replugged
                facts[f"{name} serial number"] = camera.realsense
        return facts

    @property
    def safeguards(self) -> str:
        """What an operator should know before arming."""

        def listed(values: tuple[float, ...]) -> str:
            shown = values if len(set(values)) > 1 else values[:1]
            return "/".join(f"{value:g}" for value in shown)

        return (
            f"The collision thresholds are {listed(self.collision_torque)} Nm and "
            f"{listed(self.collision_force)} N, and the floor is at {self.floor * 100:g} cm."
        )

    def action_size(self, kind: str) -> int:
        return (6 if kind == "cartesian_delta" else 7) + self.gripper

    @property
    def action_dim(self) -> int:
        return self.action_size(self.actions)

    @property
    def action_meaning(self) -> str:
        return ACTIONS[self.actions] + GRIPPER * self.gripper

    @property
    def state_dim(self) -> int:
        return sum(STATE_SIZES[part] for part in self.state)
