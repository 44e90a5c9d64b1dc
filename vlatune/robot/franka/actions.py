"""Turn each kind of action into steps of a Franka's joint targets that keep its limits.

A step is the change in the target from one tick to the next. During each tick, the arm's velocity
ramps evenly to the latest step divided by the tick's length. So the arm follows the quadratic
B-spline whose control points are the targets: it trails them by half a tick, and it comes to rest
on a target that is repeated.

A tick is one control step. Shapes: K candidate chunks, n actions in each, A action dimensions.
"""

import numpy as np

from vlatune.arrays import Array
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.motion import JointLimits, Motion

DROID_RADIANS = 0.2  # what DROID adds to a joint's target for an action of 1
DROID_TRAVEL = 1 / 3  # the fraction of that which its soft controller covers in franky-sim
IK_DAMPING = 0.05


def follow_actions(
    start: Motion, actions: Array, kind: str, limits: JointLimits, body: CollisionModel
) -> tuple[Array, Array]:
    """Follow K chunks of `actions` [K, n, A] from `start`, as closely as the limits allow.

    Return the steps [K, n, 7], and whether a limit changed each of them [K, n].
    """
    K, n = actions.shape[:2]
    steps = np.empty((K, n, 7))
    was_clipped = np.empty((K, n), bool)
    target = np.tile(start.target, (K, 1))
    step = np.tile(start.step, (K, 1))
    for tick in range(n):
        requested = _requested_step(actions[:, tick], target, kind, limits.dt, body)
        wanted = requested
        if kind == "joint_position":
            # Match the chunk's own velocity, and close the remaining gap no faster than the arm
            # could stop at its end.
            chunk_step = actions[:, tick, :7] - actions[:, tick - 1, :7] if tick else step
            chunk_step = chunk_step.clip(-limits.max_step, limits.max_step)
            gap = requested - chunk_step
            stoppable = np.sqrt(limits.max_step_change * np.abs(gap))
            max_catch_up = np.maximum(stoppable, limits.max_step_change)
            wanted = chunk_step + gap.clip(-max_catch_up, max_catch_up)
        # Slow down near the end of a joint's range.
        room = np.maximum(limits.room(target, wanted), 0)
        # Braking from a step v covers v² / (2 × max_step_change), so the first term uses an eighth
        # of the room. The second keeps any one step to a third of it.
        max_approach = np.minimum(np.sqrt(limits.max_step_change * room) / 2, room / 3)
        wanted = _scale_down(wanted.clip(-max_approach, max_approach), limits.max_step)
        step = step + _scale_down(wanted - step, limits.max_step_change)
        steps[:, tick] = step
        was_clipped[:, tick] = np.abs(step - requested).max(axis=1) > 1e-6
        target = target + step
    return steps, was_clipped


def _requested_step(
    action: Array, target: Array, kind: str, dt: float, body: CollisionModel
) -> Array:
    """Return the steps [K, 7] that actions [K, A] ask for from `target` [K, 7], before limits."""
    if kind == "joint_position":
        return action[:, :7] - target
    if kind == "joint_velocity":
        return action[:, :7] * dt
    if kind == "droid":
        return action[:, :7].clip(-1, 1) * DROID_RADIANS * DROID_TRAVEL
    # A cartesian_delta needs inverse kinematics, by damped least squares.
    jacobian = np.array([body.jacobian(pose) for pose in target])
    damped = jacobian @ jacobian.mT + IK_DAMPING**2 * np.eye(6)
    return (jacobian.mT @ np.linalg.solve(damped, action[:, :6, None]))[..., 0]


def _scale_down(values: Array, limit: Array) -> Array:
    """Scale each row of `values` [K, 7] to within `limit` [7], keeping its direction."""
    excess = (np.abs(values) / limit).max(axis=-1, keepdims=True)
    return values / np.maximum(excess, 1)
