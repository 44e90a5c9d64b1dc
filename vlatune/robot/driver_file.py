"""The robot file of an arm that runs on a user's own driver. docs/robots.md lists the keys.

A robot file is the TOML file that describes an arm, its cameras and its tasks. J is the number of
joints.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from vlatune.actions import ActionSpace
from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.plugins import import_class, source_hash
from vlatune.robot.base import Joint, Robot
from vlatune.robot.driver import CheckedDriver, checked_joints, construct_driver
from vlatune.robot.file import RobotFile, format_per_joint
from vlatune.robot.joint_limits_model import JointLimitsModel

DEFAULT_TRACKING_LAG_S = 0.5  # by default, a joint may trail by this much travel at max_speed


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


# A positive number for all joints, or one per joint.
PerJoint = Annotated[
    tuple[Annotated[float, Field(gt=0, strict=True)], ...], BeforeValidator(_as_list)
]


class DriverDescription(NamedTuple):
    """What constructing a driver reveals about it."""

    class_name: str
    source_hash: str
    joints: tuple[Joint, ...]
    connection_options: tuple[str, ...]


class DriverFile(RobotFile):
    """A robot file that names a `Robot` subclass. Positions are in that robot's own units."""

    env_name: ClassVar[str] = "robot"

    driver: str  # file.py:Name or module:Name
    max_speed: PerJoint  # units per second
    max_tracking_error: PerJoint | None = None  # how far a joint may be from its target
    options: dict[str, Any] = Field(default_factory=dict)  # the driver's keyword arguments

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: Path | None = None) -> Self:
        """Validate `values`. The driver's path is relative to the folder of the file `source`."""
        driver = values.get("driver")
        if isinstance(driver, str) and ".py:" in driver:
            folder = source.parent if source else Path()
            path = folder / Path(driver.strip()).expanduser()
            values = {**values, "driver": str(path.absolute())}
        return super().parse(values, source)

    @functools.cached_property
    def description(self) -> DriverDescription:
        """The driver's joints and identity. The first use imports and constructs the driver."""
        driver_class = import_class(self.driver, Robot)
        return DriverDescription(
            class_name=driver_class.__name__,
            source_hash=source_hash(driver_class),
            joints=checked_joints(construct_driver(driver_class, self.options)),
            connection_options=tuple(driver_class.connection_options),
        )

    @property
    def joints(self) -> tuple[Joint, ...]:
        """The joints that the driver states, in the order of the actions and the state."""
        return self.description.joints

    @model_validator(mode="after")
    def _fits_the_drivers_joints(self) -> Self:
        count = len(self.joints)
        names = ", ".join(joint.name for joint in self.joints)
        if len(self.home) != count:
            raise ValueError(
                f"`home` has {len(self.home)} numbers. Give one for each of the joints: {names}."
            )
        for key in ("max_speed", "max_tracking_error"):
            values = getattr(self, key)
            if values is not None and len(values) not in (1, count):
                raise ValueError(
                    f"`{key}` has {len(values)} numbers. Give one number, or one for each of the "
                    f"joints: {names}."
                )
        for joint, position in zip(self.joints, self.home, strict=True):
            if not joint.low <= position <= joint.high:
                raise ValueError(
                    f"`home` puts {joint.name} at {position:g}, outside its range of "
                    f"{joint.low:g} to {joint.high:g}. Give it in the robot's own units."
                )
        return self

    @property
    def action_space(self) -> ActionSpace:
        """The action space of one position target per joint."""
        return ActionSpace(
            action_dim=len(self.joints),
            action_meaning=", ".join(joint.name for joint in self.joints),
            action_kind="position",
            rate_hz=self.rate_hz,
            gripper=tuple(index for index, joint in enumerate(self.joints) if joint.is_gripper),
        )

    @property
    def state_dim(self) -> int:
        """The number of joints, since the policy observes their positions."""
        return len(self.joints)

    @property
    def safeguards(self) -> str:
        """The speed limit, and a warning that nothing prevents a collision."""
        return (
            "Targets are limited to each joint's range, and to a speed of "
            f"{format_per_joint(self.max_speed)} per second. There is no collision check without a "
            "model of the arm: it can hit the table, itself or you."
        )

    def arm_model(self, obstacles: Sequence[Any] = ()) -> JointLimitsModel:
        """Build the rules that limit each joint's range and speed."""
        if obstacles:
            raise InputError("Obstacles cannot be avoided without a model of the arm.")
        max_speed = self._for_each_joint(self.max_speed)
        if self.max_tracking_error is None:
            max_tracking_error = max_speed * DEFAULT_TRACKING_LAG_S
        else:
            max_tracking_error = self._for_each_joint(self.max_tracking_error)
        return JointLimitsModel(self.joints, max_speed, max_tracking_error, self.rate_hz)

    def make_robot(self, use_sim: bool) -> Robot:
        """Construct the user's driver, behind the checks of `CheckedDriver`."""
        self.check_runnable(use_sim)
        driver = construct_driver(import_class(self.driver, Robot), self.options)
        return CheckedDriver(driver, self.joints)

    def check_runnable(self, use_sim: bool) -> None:
        """Refuse --sim, which moves the arm with no operator, when the arm may be a real one."""
        if use_sim:
            raise InputError(
                "--sim starts a simulated Franka, and this file has its own driver. Leave out "
                "--sim. To try a policy without moving the arm, use `serve --shadow`."
            )

    def identity(self) -> dict[str, Any]:
        """Identify the driver by its source code, so that moving its file changes nothing."""
        identity = self._identity_without("driver", "options")
        for key, value in self._driver_facts().items():
            identity[f"robot's {key}"] = value
        identity["robot's driver source"] = self.description.source_hash
        return identity

    def facts(self) -> dict[str, Any]:
        """Return the driver's name, joints and options, the speed limit and the cameras."""
        facts = self._facts_without("driver", "options", "max_tracking_error")
        facts["max_speed"] = self._for_each_joint(self.max_speed).tolist()
        return facts | self._driver_facts()

    def _driver_facts(self) -> dict[str, Any]:
        """Return the driver's name, its joints, and its options except those for connecting."""
        options = self.model_dump(mode="json")["options"]
        for key in self.description.connection_options:
            options.pop(key, None)
        return {
            "driver": self.description.class_name,
            "joint names": [joint.name for joint in self.joints],
            "joint ranges": [[joint.low, joint.high] for joint in self.joints],
            "options": options,
        }

    def _for_each_joint(self, values: Sequence[float]) -> Array:
        """Expand one value, or one per joint, to an array [J]."""
        return np.full(len(self.joints), values, float)
