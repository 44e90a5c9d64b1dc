"""A faster control step for gym-pusht, with the same arithmetic.

The speed comes from calling Chipmunk, the C physics engine under pymunk, directly, without
building Python vector objects. Every private name of gym-pusht, pymunk and shapely that vlatune
uses is in this file. Their versions are pinned, and tests/test_pusht.py compares the result with
the upstream environment.
"""

import math
import os
import struct
import warnings
from typing import Any

import numpy as np
import shapely
from pymunk._chipmunk_cffi import lib as chipmunk

from vlatune.arrays import Array

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
warnings.filterwarnings("ignore", "pkg_resources is deprecated")  # raised by importing pygame
from gym_pusht.envs import PushTEnv  # noqa: E402

SUBSTEPS = 10  # physics steps per control step

# The T's outline goes to shapely as well-known binary (WKB), because shapely parses that far faster
# than it builds polygons from coordinates. The T is a multipolygon of two rectangles.
WKB_LITTLE_ENDIAN = 1
WKB_POLYGON = 3
WKB_MULTIPOLYGON = 6
T_HEADER = (WKB_LITTLE_ENDIAN, WKB_MULTIPOLYGON, 2)  # two polygons
RECTANGLE_HEADER = (WKB_LITTLE_ENDIAN, WKB_POLYGON, 1, 5)  # one closed ring of five points
T_LAYOUT = struct.Struct("<BII BIII10d BIII10d")  # T_HEADER, then each rectangle and its points
RAISE_IF_INVALID = np.uint8(2)  # shapely's code for on_invalid="raise"


class FastPushT(PushTEnv):
    """gym-pusht's own scene, reset and renderer, with `advance` as a faster `step`."""

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        """Reset as upstream does, and cache the geometry that the reward needs."""
        state, info = super().reset(seed=seed, options=options)
        # Upstream takes the two rectangles from a set, so the last bit of its rewards depends on
        # memory addresses. `_block_shapes` is a list, which makes the rewards repeatable.
        self._rectangles = [
            [tuple(corner) for corner in shape.get_vertices()] for shape in self._block_shapes
        ]
        self._goal = self._t_outline(self.get_goal_pose_body(self.goal_pose))
        self._goal_area = self._goal.area
        # The block's pose when `_coverage` was last computed.
        self._scored_pose: tuple[float, float, float] | None = None
        return state, info

    def _setup(self) -> None:
        """Build upstream's scene, without the Python callback that it runs at every contact."""
        super()._setup()
        # That callback only counts contacts for `info`. Replace it with Chipmunk's default, which
        # does nothing, and is taken from the handler of an unused pair of collision types.
        no_op = chipmunk.cpSpaceAddCollisionHandler(self.space._space, 1, 1).postSolveFunc
        self.collision_handeler._handler.postSolveFunc = no_op

    def advance(self, target_x: float, target_y: float) -> tuple[Array, float, bool]:
        """Run one control step toward a target in pixels, and return (state, reward, success)."""
        # These are bound to local names to keep attribute lookups out of the loop.
        agent = self.agent._body
        space = self.space._space
        get_position = chipmunk.cpBodyGetPosition
        set_velocity = chipmunk.cpBodySetVelocity
        step_physics = chipmunk.cpSpaceStep
        k_p = self.k_p
        k_v = self.k_v
        dt = self.dt

        # A PD controller drives the agent toward the target.
        velocity = chipmunk.cpBodyGetVelocity(agent)
        position = get_position(agent)
        vx = velocity.x
        vy = velocity.y
        for _ in range(SUBSTEPS):
            vx += (k_p * (target_x - position.x) - k_v * vx) * dt
            vy += (k_p * (target_y - position.y) - k_v * vy) * dt
            velocity.x = vx
            velocity.y = vy
            set_velocity(agent, velocity)
            step_physics(space, dt)
            position = get_position(agent)

        block = self.block._body
        block_position = get_position(block)
        block_x = block_position.x
        block_y = block_position.y
        block_angle = chipmunk.cpBodyGetAngle(block)
        block_pose = (block_x, block_y, block_angle)
        if block_pose != self._scored_pose:  # the coverage changes only when the block moves
            overlap = shapely.lib.intersection(self._goal, self._t_outline(self.block))
            self._coverage = float(shapely.lib.area(overlap)) / self._goal_area
            self._scored_pose = block_pose

        state = np.array((position.x, position.y, block_x, block_y, block_angle % math.tau))
        reward = min(self._coverage / self.success_threshold, 1.0)
        success = self._coverage > self.success_threshold
        return state, reward, success

    def image(self) -> Array:
        """Render the uint8 [96, 96, 3] image that gym-pusht's observation calls `pixels`."""
        return self._render()

    def _t_outline(self, body: Any) -> Any:
        """Return the T as a shapely geometry, placed at the pose of the pymunk `body`."""
        to_world = chipmunk.cpBodyLocalToWorld
        chipmunk_body = body._body
        fields: list[float] = list(T_HEADER)
        for corners in self._rectangles:
            a, b, c, d = [to_world(chipmunk_body, corner) for corner in corners]
            fields += RECTANGLE_HEADER
            fields += (a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y, a.x, a.y)
        return shapely.lib.from_wkb(np.array(T_LAYOUT.pack(*fields), object), RAISE_IF_INVALID)
