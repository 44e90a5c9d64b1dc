"""gym-pusht's step, with the same arithmetic and none of its Python vectors.

Every private name of gym-pusht, pymunk and shapely that vlatune uses is in this file. The
versions are pinned, and tests/test_pusht.py compares the result with the stock environment.
"""

import math
import os
import struct
import warnings
from typing import Any

import numpy as np
import shapely
from pymunk._chipmunk_cffi import lib as chipmunk

from vlatune.spec import Array

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
warnings.filterwarnings("ignore", "pkg_resources is deprecated")  # pygame's own import
from gym_pusht.envs import PushTEnv  # noqa: E402

SUBSTEPS = 10
# Well-known binary for two rectangles: shapely parses it far faster than it builds polygons.
TEE = struct.Struct("<BII" + "BIII10d" * 2)
LITTLE_ENDIAN, POLYGON, MULTIPOLYGON = 1, 3, 6
RAISE_IF_INVALID = np.uint8(2)


class LeanPushT(PushTEnv):
    """The stock scene, reset and renderer around a faster control step."""

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        state, info = super().reset(seed=seed, options=options)
        # Stock takes the two rectangles from a set, so its rewards vary in the last bit with
        # memory addresses. A fixed order makes them repeatable.
        self._rectangles = [[tuple(v) for v in part.get_vertices()] for part in self._block_shapes]
        self._goal = self._outline(self.get_goal_pose_body(self.goal_pose))
        self._goal_area = self._goal.area
        self._scored_pose: tuple[float, float, float] | None = None
        return state, info

    def _setup(self) -> None:
        super()._setup()
        # The Python callback only counts contacts for `info`; put chipmunk's no-op back.
        no_op = chipmunk.cpSpaceAddCollisionHandler(self.space._space, 1, 1).postSolveFunc
        self.collision_handeler._handler.postSolveFunc = no_op

    def advance(self, target_x: float, target_y: float) -> tuple[Array, float, bool]:
        """One control step toward a target, giving (state, reward, success)."""
        agent, block, space = self.agent._body, self.block._body, self.space._space
        get_position, set_velocity = chipmunk.cpBodyGetPosition, chipmunk.cpBodySetVelocity
        step, k_p, k_v, dt = chipmunk.cpSpaceStep, self.k_p, self.k_v, self.dt
        velocity, position = chipmunk.cpBodyGetVelocity(agent), get_position(agent)
        vx, vy = velocity.x, velocity.y
        for _ in range(SUBSTEPS):
            velocity.x = vx = vx + (k_p * (target_x - position.x) - k_v * vx) * dt
            velocity.y = vy = vy + (k_p * (target_y - position.y) - k_v * vy) * dt
            set_velocity(agent, velocity)
            step(space, dt)
            position = get_position(agent)

        origin = get_position(block)
        pose = x, y, angle = origin.x, origin.y, chipmunk.cpBodyGetAngle(block)
        if pose != self._scored_pose:
            overlap = shapely.lib.intersection(self._goal, self._outline(self.block))
            self._coverage = float(shapely.lib.area(overlap)) / self._goal_area
            self._scored_pose = pose
        state = np.array((position.x, position.y, x, y, angle % math.tau))
        threshold = self.success_threshold
        return state, min(self._coverage / threshold, 1.0), self._coverage > threshold

    def image(self) -> Array:
        """The 96 × 96 frame that gym-pusht gives as `pixels`."""
        return self._render()

    def _outline(self, body: Any) -> Any:
        to_world, pointer = chipmunk.cpBodyLocalToWorld, body._body
        fields: list[float] = [LITTLE_ENDIAN, MULTIPOLYGON, 2]
        for corners in self._rectangles:
            a, b, c, d = [to_world(pointer, corner) for corner in corners]
            fields += (LITTLE_ENDIAN, POLYGON, 1, 5)  # one closed ring of five points
            fields += (a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y, a.x, a.y)
        return shapely.lib.from_wkb(np.array(TEE.pack(*fields), object), RAISE_IF_INVALID)
