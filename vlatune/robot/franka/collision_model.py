"""A Franka's shape and its surroundings, as a MuJoCo model.

Each link is one capsule around the FR3's collision mesh, with the fingers open. Distances between
capsules are exact and quick to compute. The Panda and the FR3 have the same kinematics.
A "pose" here is the 7 joint angles, and the "tip" is the point between the fingertips.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vlatune.arrays import Array
from vlatune.plugins import require_package
from vlatune.robot.franka.file import FrankaFile
from vlatune.robot.franka.surroundings import Obstacle

QUERY_MARGIN = 0.08  # distances are computed up to this many metres beyond the clearance
# Each joint's position and quaternion in the frame of the link before it.
JOINT_FRAMES = (
    ("0 0 0.333", "1 0 0 0"),
    ("0 0 0", "1 -1 0 0"),
    ("0 -0.316 0", "1 1 0 0"),
    ("0.0825 0 0", "1 1 0 0"),
    ("-0.0825 0.384 0", "1 -1 0 0"),
    ("0 0 0", "1 1 0 0"),
    ("0.088 0 0", "1 1 0 0"),
)
CAPSULES = {  # the two ends of each capsule's axis, and its radius
    "the base": ("-0.056 -0.001 0.017 -0.001 0 0.052", 0.106),
    "link 1": ("0 -0.054 0 0 0 -0.14", 0.078),
    "link 2": ("0 0.002 0.054 0 -0.142 0", 0.077),
    "link 3": ("0.083 0.042 -0.002 0 0.001 -0.082", 0.07),
    "link 4": ("0.001 -0.001 0.043 -0.082 0.084 0.001", 0.07),
    "link 5": ("0.002 0.012 -0.245 0 0.066 0.003", 0.068),
    "link 6": ("0.022 0.007 0.004 0.087 0.009 -0.002", 0.076),
    "link 7": ("-0.006 -0.006 0.072 0.033 0.033 0.084", 0.05),
    "the hand": ("0 -0.076 0.021 0 0.06 0.031", 0.05),
    "the fingers": ("0 -0.057 0.084 0 0.057 0.084", 0.03),
}
PARTS = tuple(CAPSULES)
# Each joint's longest lever arm. Neither the tip nor any point on a capsule's axis moves more
# metres than this per radian of that joint.
LEVERS = np.array([0.96, 0.96, 0.72, 0.65, 0.25, 0.25, 0.08])


class CollisionModel:
    """Computes a Franka's kinematics, and its distances to itself and to its surroundings."""

    def __init__(self, robot: FrankaFile, extra_obstacles: Sequence[Obstacle] = ()) -> None:
        require_package("mujoco", "A Franka", "franka")
        import mujoco

        obstacles = [*robot.obstacles, *extra_obstacles]
        self._mujoco = mujoco
        self._max_distance = robot.clearance + QUERY_MARGIN
        self._model = mujoco.MjModel.from_xml_string(
            _scene_xml(robot, obstacles, self._max_distance)
        )
        self._data = mujoco.MjData(self._model)
        self._qpos = self._data.qpos
        self._obstacle_names = {
            f"o{number}": obstacle.name for number, obstacle in enumerate(obstacles)
        }

    def clearances(self, poses: Array) -> Array:
        """Return the smallest gap [M], in metres, between things that must not touch.

        `poses` is [M, 7]. A gap is negative in a collision, and is capped just past the clearance.
        """
        # This is the safety layer's inner loop, so its attributes are looked up once.
        model = self._model
        data = self._data
        qpos = self._qpos
        run_kinematics = self._mujoco.mj_kinematics
        find_contacts = self._mujoco.mj_collision
        gaps = np.full(len(poses), self._max_distance)
        for row, pose in enumerate(poses):
            qpos[:] = pose
            run_kinematics(model, data)
            find_contacts(model, data)
            if data.ncon:
                gaps[row] = min(data.contact.dist.tolist())
        return gaps

    def nearest(self, pose: Array) -> str:
        """Name the two things that are closest to touching, and give their distance."""
        (distance,) = self.clearances(pose[None])
        if not self._data.ncon:
            return f"nothing is within {self._max_distance * 100:.0f} cm"
        first, second = self._data.contact.geom[self._data.contact.dist.argmin()]
        return (
            f"{self._name_of(first)} and {self._name_of(second)} are {distance * 100:.1f} cm apart"
        )

    def tip(self, pose: Array) -> Array:
        """Return the position [3] of the point between the fingertips."""
        self._set_pose(pose)
        return self._data.site_xpos[0].copy()

    def hand_rotation(self, pose: Array) -> Array:
        """Return the hand's rotation vector [3].

        Its angle runs from 0 to 2π, so that it does not jump when the hand points down.
        """
        self._set_pose(pose)
        quaternion = self._data.body("hand").xquat
        if quaternion[1] < 0:
            quaternion = -quaternion
        w, axis = np.split(quaternion, [1])
        axis_length = np.linalg.norm(axis)
        return 2 * np.arctan2(axis_length, w) * axis / max(float(axis_length), 1e-12)

    def jacobian(self, pose: Array) -> Array:
        """Return the Jacobian [6, 7] of the tip's position and the hand's rotation."""
        self._set_pose(pose)
        self._mujoco.mj_comPos(self._model, self._data)
        jacobian = np.empty((6, 7))
        self._mujoco.mj_jacSite(self._model, self._data, jacobian[:3], jacobian[3:], 0)
        return jacobian

    def distance_between(self, pose: Array, other_pose: Array) -> float:
        """Return the furthest, in metres, that any capsule's end moves between two poses."""
        offsets = self._capsule_ends(pose) - self._capsule_ends(other_pose)
        return float(np.linalg.norm(offsets, axis=2).max())

    def _capsule_ends(self, pose: Array) -> Array:
        """Return the positions [2, geoms, 3] of both ends of every geom's z axis."""
        self._set_pose(pose)
        half_axes = self._data.geom_xmat[:, 2::3] * self._model.geom_size[:, 1:2]
        return self._data.geom_xpos + np.stack([half_axes, -half_axes])

    def _name_of(self, geom_id: int) -> str:
        name = self._model.geom(geom_id).name
        return self._obstacle_names.get(name, name)

    def _set_pose(self, pose: Array) -> None:
        self._qpos[:] = pose
        self._mujoco.mj_kinematics(self._model, self._data)


def _scene_xml(robot: FrankaFile, obstacles: Sequence[Obstacle], margin: float) -> str:
    """Return the MJCF of the arm and its surroundings.

    Obstacles are named o0, o1 and so on, so that no text of the user's enters the XML.
    """
    world = [_plane_xml("the floor", (0, 0, robot.floor), (0, 0, 1))]
    walls = []
    for axis, inward in zip("xyz", np.eye(3), strict=True):
        low_wall = f"the workspace's low {axis}"
        high_wall = f"the workspace's high {axis}"
        world.append(_plane_xml(low_wall, robot.workspace.low, inward))
        world.append(_plane_xml(high_wall, robot.workspace.high, -inward))
        walls += [low_wall, high_wall]
    world += [_obstacle_xml(f"o{number}", obstacle) for number, obstacle in enumerate(obstacles)]

    # Within the joints' limits, no other two links can meet.
    pairs = [(near, far) for near in PARTS[:3] for far in PARTS[5:]]
    pairs += [("the floor", part) for part in PARTS[2:]]
    pairs += [(wall, "the tip") for wall in walls]
    pairs += [(f"o{number}", part) for number in range(len(obstacles)) for part in PARTS[1:]]
    contacts = "".join(f'<pair geom1="{a}" geom2="{b}" margin="{margin}"/>' for a, b in pairs)
    return (
        '<mujoco><compiler angle="radian"/><size memory="2M"/>'
        '<default><geom contype="0" conaffinity="0"/></default>'
        f"<worldbody>{_capsule_xml('the base')}{''.join(world)}{_arm_xml()}</worldbody>"
        f"<contact>{contacts}</contact></mujoco>"
    )


def _arm_xml() -> str:
    """Return the nested bodies of the 7 links and the hand, built from the hand inward."""
    xml = (
        '<body name="hand" pos="0 0 0.107" quat="0.9238795 0 0 -0.3826834">'
        f"{_capsule_xml('the hand')}{_capsule_xml('the fingers')}"
        '<geom name="the tip" pos="0 0 0.1034" size="1e-9"/><site pos="0 0 0.1034"/></body>'
    )
    for number, (position, quaternion) in reversed(list(enumerate(JOINT_FRAMES, 1))):
        capsule = _capsule_xml(f"link {number}")
        xml = f'<body pos="{position}" quat="{quaternion}"><joint/>{capsule}{xml}</body>'
    return xml


def _capsule_xml(name: str) -> str:
    ends, radius = CAPSULES[name]
    return f'<geom name="{name}" type="capsule" fromto="{ends}" size="{radius}"/>'


def _plane_xml(name: str, point: Any, normal: Any) -> str:
    placement = f'pos="{_numbers(point)}" zaxis="{_numbers(normal)}"'
    return f'<geom name="{name}" type="plane" size="0 0 1" {placement}/>'


def _obstacle_xml(name: str, obstacle: Obstacle) -> str:
    if obstacle.size:
        shape = f'type="box" size="{_numbers(np.divide(obstacle.size, 2))}"'
    else:
        shape = f'size="{obstacle.radius}"'
    placement = f'pos="{_numbers(obstacle.center)}" euler="0 0 {obstacle.yaw}"'
    return f'<geom name="{name}" {shape} {placement}/>'


def _numbers(values: Any) -> str:
    """Write a vector as MJCF does, with spaces between the numbers."""
    return " ".join(map(str, np.ravel(values).tolist()))
