"""From a policy's actions to joint targets that keep the limits, and how the arm moves by them.

The arm gets one target a tick. Its velocity ramps evenly through each tick to the last step over
the tick's length, so it follows the quadratic B-spline whose control points are the targets. It
trails them by half a tick, and comes to rest on a target that is repeated.
"""

from typing import NamedTuple

import numpy as np

from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.limits import JointLimits
from vlatune.spec import Array

DROID_RADIANS = 0.2  # for an action of 1
DROID_YIELD = 1 / 3  # of that, under DROID's soft controller, as franky-sim's arm travels it
DAMPING = 0.05  # of the inverse kinematics
GENTLY = 0.7  # of the limits


class Motion(NamedTuple):
    """Where the targets have got to."""

    target: Array  # [7]
    step: Array  # [7], from the target before


def follow(
    start: Motion, actions: Array, kind: str, limits: JointLimits, body: CollisionModel
) -> tuple[Array, Array]:
    """Steps [K, n, 7] for actions [K, n, A], and which of them [K, n] a limit changed."""
    K, n = actions.shape[:2]
    steps, clipped = np.empty((K, n, 7)), np.empty((K, n), bool)
    target, step = np.tile(start.target, (K, 1)), np.tile(start.step, (K, 1))
    for tick in range(n):
        wanted = asked = _asked(actions[:, tick], target, kind, limits.dt, body)
        if kind == "joint_position":  # close a gap no faster than the arm could stop at its end
            pace = actions[:, tick, :7] - actions[:, tick - 1, :7] if tick else step
            gap = asked - (pace := pace.clip(-limits.step, limits.step))
            most = np.maximum(np.sqrt(limits.change * np.abs(gap)), limits.change)
            wanted = pace + gap.clip(-most, most)
        room = np.maximum(limits.room(target, wanted), 0)
        most = np.minimum(np.sqrt(limits.change * room) / 2, room / 3)
        wanted = _within(wanted.clip(-most, most), limits.step)
        steps[:, tick] = step = step + _within(wanted - step, limits.change)
        clipped[:, tick] = np.abs(step - asked).max(axis=1) > 1e-6
        target = target + step
    return steps, clipped


def braking(step: Array, limits: JointLimits) -> Array:
    """The steps [..., m, 7] after `step` [..., 7] that end it in a straight line. The last is 0."""
    ticks = (np.abs(step) / limits.change).max(axis=-1, keepdims=True)
    counts = np.arange(1, max(np.ceil(ticks.max()), 1) + 1)
    return np.maximum(1 - counts / np.maximum(ticks, 1), 0)[..., None] * step[..., None, :]


def straight(start: Array, end: Array, limits: JointLimits) -> Array:
    """Targets [n, 7] from rest to rest, along a line in joint space."""
    span = np.abs(end - start) / GENTLY
    ticks = max((1.5 * span / limits.step).max(), np.sqrt(6 * span / limits.change).max(), 1)
    u = np.linspace(0, 1, int(np.ceil(ticks)) + 1)[1:, None]
    return start + u**2 * (3 - 2 * u) * (end - start)


def _asked(action: Array, target: Array, kind: str, dt: float, body: CollisionModel) -> Array:
    if kind == "joint_position":
        return action[:, :7] - target
    if kind == "joint_velocity":
        return action[:, :7] * dt
    if kind == "droid":
        return action[:, :7].clip(-1, 1) * DROID_RADIANS * DROID_YIELD
    jacobian = np.array([body.jacobian(pose) for pose in target])
    stiffened = jacobian @ jacobian.mT + DAMPING**2 * np.eye(6)
    return (jacobian.mT @ np.linalg.solve(stiffened, action[:, :6, None]))[..., 0]


def _within(values: Array, most: Array) -> Array:
    """Scaled down as a whole, which keeps the direction."""
    return values / np.maximum((np.abs(values) / most).max(axis=-1, keepdims=True), 1)
