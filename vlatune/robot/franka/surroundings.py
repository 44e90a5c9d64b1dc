"""The obstacles and the workspace in a Franka's robot file, in metres from the arm's base."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from vlatune.config import StrictModel

SHOULDER = (0.0, 0.0, 0.333)  # where the axes of joints 1 and 2 meet
REACH = 0.95  # metres from the shoulder to the fingertips of a stretched arm
# A side further from the base than this protects nothing, so its unit or decimal point is wrong.
MAX_WORKSPACE_SIDE = 2.0
UNITS_HINT = "Lengths are in metres, from the arm's base."

Coordinate = Annotated[float, Field(ge=-10, le=10, strict=True)]
Point = tuple[Coordinate, Coordinate, Coordinate]
Length = Annotated[float, Field(gt=0, le=10, strict=True)]


class Obstacle(StrictModel):
    """A box with edges of `size`, turned by `yaw` radians about the vertical, or a sphere."""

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
        """Return the distance from the obstacle's surface to `point`, or 0 if that is inside."""
        if self.size is None:
            return max(math.dist(point, self.center) - (self.radius or 0), 0)
        x, y, z = np.subtract(point, self.center)
        cos = math.cos(self.yaw)
        sin = math.sin(self.yaw)
        along_edges = np.abs([cos * x + sin * y, cos * y - sin * x, z])
        outside = np.maximum(along_edges - np.divide(self.size, 2), 0)
        return math.hypot(*outside)


class Workspace(StrictModel):
    """The box, given by two corners, that the point between the fingertips stays in."""

    low: Point
    high: Point

    @model_validator(mode="after")
    def _has_volume(self) -> Self:
        if any(low >= high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("each of `low` must be below its `high`.")
        return self

    @model_validator(mode="after")
    def _is_near_the_arm(self) -> Self:
        side = max(self.low + self.high, key=abs)
        if abs(side) > MAX_WORKSPACE_SIDE:
            raise ValueError(
                f"a side at {side:g} m is far beyond the arm's reach of {REACH} m. {UNITS_HINT} "
                f"To leave a side open, put it {MAX_WORKSPACE_SIDE:g} m away."
            )
        if self.distance_to(SHOULDER) > REACH:
            raise ValueError(f"all of it is beyond the arm's reach of {REACH} m. {UNITS_HINT}")
        return self

    def distance_to(self, point: Point) -> float:
        """Return the distance from the box to `point`, or 0 if that is inside."""
        return math.dist(point, np.clip(point, self.low, self.high))
