"""The arm's shape among its surroundings, in MuJoCo.

Each link is one capsule around the FR3's collision mesh, with the fingers open. Capsules give
exact distances, and quickly. The kinematics are those of both the Panda and the FR3.
"""

from collections.abc import Sequence

import numpy as np

from vlatune.plugins import require_package
from vlatune.robot.file import Obstacle, RobotFile
from vlatune.spec import Array

SIGHT = 0.08  # metres beyond the clearance up to which distances are found
# Each joint's place on the link before it, as a position and a quaternion.
JOINTS = (
    ("0 0 0.333", "1 0 0 0"),
    ("0 0 0", "1 -1 0 0"),
    ("0 -0.316 0", "1 1 0 0"),
    ("0.0825 0 0", "1 1 0 0"),
    ("-0.0825 0.384 0", "1 -1 0 0"),
    ("0 0 0", "1 1 0 0"),
    ("0.088 0 0", "1 1 0 0"),
)
CAPSULES = {  # the axis' two ends, and the radius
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
# No point on a capsule's axis, nor the tip, moves further than this for a radian of each joint.
LEVERS = np.array([0.96, 0.96, 0.72, 0.65, 0.25, 0.25, 0.08])


class CollisionModel:
    def __init__(self, robot: RobotFile, more: Sequence[Obstacle] = ()) -> None:
        require_package("mujoco", "A Franka", "franka")
        import mujoco

        obstacles = [*robot.obstacles, *more]
        self._mujoco, self._far = mujoco, robot.clearance + SIGHT
        self._model = mujoco.MjModel.from_xml_string(_scene(robot, obstacles, self._far))
        self._data = mujoco.MjData(self._model)
        self._qpos = self._data.qpos
        self._names = {f"o{n}": obstacle.name for n, obstacle in enumerate(obstacles)}

    def clearances(self, poses: Array) -> Array:
        """For each of [M, 7]: the least distance between any two things that must not touch."""
        model, data, qpos, found = (
            self._model,
            self._data,
            self._qpos,
            np.full(len(poses), self._far),
        )
        place, collide = self._mujoco.mj_kinematics, self._mujoco.mj_collision
        for row, pose in enumerate(poses):
            qpos[:] = pose
            place(model, data)
            collide(model, data)
            if data.ncon:
                found[row] = min(data.contact.dist.tolist())
        return found

    def nearest(self, pose: Array) -> str:
        """The two things that are closest, in words."""
        (distance,) = self.clearances(pose[None])
        if not self._data.ncon:
            return f"nothing is within {self._far * 100:.0f} cm"
        pair = self._data.contact.geom[self._data.contact.dist.argmin()]
        first, second = (self._names.get(name := self._model.geom(one).name, name) for one in pair)
        return f"{first} and {second} are {distance * 100:.1f} cm apart"

    def tip(self, pose: Array) -> Array:
        """The point between the fingertips."""
        self._place(pose)
        return self._data.site_xpos[0].copy()

    def hand_rotation(self, pose: Array) -> Array:
        """As a rotation vector, whose angle runs to 2π so that pointing down is no seam."""
        self._place(pose)
        quaternion = self._data.body("hand").xquat
        w, axis = np.split(quaternion if quaternion[1] >= 0 else -quaternion, [1])
        return 2 * np.arctan2(size := np.linalg.norm(axis), w) * axis / max(float(size), 1e-12)

    def jacobian(self, pose: Array) -> Array:
        """[6, 7], of the tip's position and the hand's rotation."""
        self._place(pose)
        self._mujoco.mj_comPos(self._model, self._data)
        jacobian = np.empty((6, 7))
        self._mujoco.mj_jacSite(self._model, self._data, jacobian[:3], jacobian[3:], 0)
        return jacobian

    def apart(self, pose: Array, other: Array) -> float:
        """The furthest that any capsule's end lies from where it is in the other pose."""
        ends = []
        for one in (pose, other):
            self._place(one)
            half = self._data.geom_xmat[:, 2::3] * self._model.geom_size[:, 1:2]
            ends.append(self._data.geom_xpos + np.stack([half, -half]))
        return float(np.linalg.norm(ends[0] - ends[1], axis=2).max())

    def _place(self, pose: Array) -> None:
        self._qpos[:] = pose
        self._mujoco.mj_kinematics(self._model, self._data)


def _scene(robot: RobotFile, obstacles: Sequence[Obstacle], margin: float) -> str:
    """Only numbers of the user's go into it."""

    def text(numbers: object) -> str:
        return " ".join(map(str, np.ravel(numbers).tolist()))  # type: ignore[call-overload]

    def capsule(name: str) -> str:
        ends, radius = CAPSULES[name]
        return f'<geom name="{name}" type="capsule" fromto="{ends}" size="{radius}"/>'

    arm = (
        f'<body name="hand" pos="0 0 0.107" quat="0.9238795 0 0 -0.3826834">{capsule(PARTS[8])}'
        f'{capsule(PARTS[9])}<geom name="the tip" pos="0 0 0.1034" size="1e-9"/>'
        '<site pos="0 0 0.1034"/></body>'
    )
    for (position, quaternion), part in reversed(list(zip(JOINTS, PARTS[1:], strict=False))):
        arm = f'<body pos="{position}" quat="{quaternion}"><joint/>{capsule(part)}{arm}</body>'

    planes = {"the floor": ((0, 0, robot.floor), (0, 0, 1))}
    for axis, inward in zip("xyz", np.eye(3), strict=True):
        planes[f"the workspace's low {axis}"] = robot.workspace.low, inward  # type: ignore[assignment]
        planes[f"the workspace's high {axis}"] = robot.workspace.high, -inward  # type: ignore[assignment]
    world = [
        f'<geom name="{name}" type="plane" size="0 0 1" pos="{text(at)}" zaxis="{text(up)}"/>'
        for name, (at, up) in planes.items()
    ]
    for number, one in enumerate(obstacles):
        shape = (
            f'type="box" size="{text(np.divide(one.size, 2))}"'
            if one.size
            else f'size="{one.radius}"'
        )
        world.append(
            f'<geom name="o{number}" {shape} pos="{text(one.center)}" euler="0 0 {one.yaw}"/>'
        )

    # Within the joints' limits, no other two links can meet.
    pairs = [(near, far) for near in PARTS[:3] for far in PARTS[5:]]
    pairs += [("the floor", part) for part in PARTS[2:]]
    pairs += [(plane, "the tip") for plane in list(planes)[1:]]
    pairs += [(f"o{number}", part) for number in range(len(obstacles)) for part in PARTS[1:]]
    contacts = "".join(f'<pair geom1="{a}" geom2="{b}" margin="{margin}"/>' for a, b in pairs)
    return (
        '<mujoco><compiler angle="radian"/><size memory="2M"/>'
        '<default><geom contype="0" conaffinity="0"/></default>'
        f"<worldbody>{capsule(PARTS[0])}{''.join(world)}{arm}</worldbody>"
        f"<contact>{contacts}</contact></mujoco>"
    )
