"""The planner that sets franka-reach's time limit, and whose paths its policy learns from.

A step is the change in the 7 joint targets from one tick (one control step) to the next.
"""

import itertools
import math

import numpy as np

from vlatune.arrays import Array
from vlatune.robot.franka.actions import follow_actions
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.motion import JointLimits, Motion

CLEARANCE = 0.05  # metres
CRUISE_SPEED = 0.85  # as a fraction of the velocity limit
ACCELERATION = 0.6  # as a fraction of the acceleration limit
DETOURS = np.array(  # offsets of a path's middle, upward and outward, in metres
    [
        (size * math.cos(angle), size * math.sin(angle))
        for size, angle in itertools.product(np.arange(0.06, 0.37, 0.05), np.linspace(-1.6, 1.6, 5))
    ]
)
PROGRESS = np.linspace(0, 1, 25)[:, None]  # where a path is sampled

# The Franka's dimensions, in metres.
SHOULDER_HEIGHT = 0.333
UPPER_ARM = 0.316
FOREARM = 0.384
ELBOW_OFFSET = 0.0825
WRIST_OFFSET = 0.088
HAND_LENGTH = 0.2104  # from the wrist down to the fingertips


def posture(tip: Array) -> Array:
    """Return joint angles [7] that put the fingertips at `tip` [3].

    The arm lies in one vertical plane, and the hand points down.
    """
    x, y, z = tip
    # The shoulder, the elbow and the wrist form a triangle.
    wrist_out = math.hypot(x, y) - WRIST_OFFSET
    wrist_up = z + HAND_LENGTH - SHOULDER_HEIGHT
    upper_side = math.hypot(UPPER_ARM, ELBOW_OFFSET)
    lower_side = math.hypot(FOREARM, ELBOW_OFFSET)
    span = math.hypot(wrist_out, wrist_up)

    def angle_to_span(side: float, opposite: float) -> float:
        cosine = (side**2 + span**2 - opposite**2) / (2 * side * span)
        return math.acos(min(max(cosine, -1), 1))

    heading = math.atan2(y, x)
    lean = math.atan2(wrist_out, wrist_up)
    shoulder = lean - angle_to_span(upper_side, lower_side) - math.atan2(ELBOW_OFFSET, UPPER_ARM)
    wrist = lean + angle_to_span(lower_side, upper_side) + math.atan2(ELBOW_OFFSET, FOREARM)
    return np.array([heading, shoulder, 0, shoulder - wrist, 0, wrist, heading + math.pi / 4])


def plan(body: CollisionModel, limits: JointLimits, start: Motion, goal: Array) -> Array | None:
    """Return targets [n, 7] that bring the fingertips to rest at `goal` [3], or None.

    The path is straight in joint space if that is clear, and otherwise the shortest clear detour.
    """
    first = start.target
    last = posture(goal)
    # An end that is already close to something lowers the clearance that the path must keep.
    end_clearance = body.clearances(np.array([first, last])).min()
    clearance = min(CLEARANCE, end_clearance - 0.002)

    def is_clear(path: Array) -> bool:
        if not ((limits.low < path) & (path < limits.high)).all():
            return False
        # Check every fourth pose first, so that a blocked path is rejected early.
        return all(body.clearances(path[offset::4]).min() >= clearance for offset in (0, 2, 1, 3))

    path = first + PROGRESS * (last - first)
    if not is_clear(path):
        middle = body.tip((first + last) / 2)
        outward = middle[:2] / np.linalg.norm(middle[:2])
        directions = np.array([[0, 0, 1], [*outward, 0]])
        bulges = [posture(middle + detour @ directions) - posture(middle) for detour in DETOURS]
        # The parabola 4u(1 − u) is 0 at both ends of the path, and 1 at its middle.
        detours = [path + 4 * PROGRESS * (1 - PROGRESS) * bulge for bulge in bulges]
        shortest = next(filter(is_clear, sorted(detours, key=path_length)), None)
        if shortest is None:
            return None
        path = shortest
    targets = _targets_along(path, start.step, limits)
    steps, _ = follow_actions(start, targets[None], "joint_position", limits, body)
    return first + steps[0].cumsum(axis=0)


def path_length(path: Array) -> float:
    """Return the length of `path` [n, 7] in joint space, in radians."""
    return float(np.linalg.norm(np.diff(path, axis=0), axis=1).sum())


def _targets_along(path: Array, step: Array, limits: JointLimits) -> Array:
    """Return one target per tick [n, 7] along `path`, with a trapezoidal speed profile.

    The arm is already moving by `step` [7] per tick. Distances here are in ticks at full speed.
    """
    segment_ticks = (np.abs(np.diff(path, axis=0)) / limits.max_step).max(axis=1)
    distances = np.append(0, segment_ticks.cumsum())
    full_step = (path[1] - path[0]) / max(distances[1], 1e-9)
    acceleration = ACCELERATION * float(np.max(limits.max_step_change / limits.max_step))
    speed = float(np.clip(step @ full_step / max(full_step @ full_step, 1e-12), 0, CRUISE_SPEED))
    sideways_step = step - speed * full_step

    covered = [0.0]
    while True:
        remaining = distances[-1] - covered[-1]
        if remaining <= 1e-9 and len(covered) >= 4:
            break
        # Braking in whole ticks from a speed v covers v(v + a) / 2a. Solve that for v.
        braking_term = 2 * acceleration * max(remaining, 0) + acceleration**2 / 4
        stoppable_speed = math.sqrt(braking_term) - acceleration / 2
        speed = min(CRUISE_SPEED, speed + acceleration, stoppable_speed)
        covered.append(covered[-1] + min(max(speed, acceleration), remaining))
    targets = np.transpose([np.interp(covered[1:], distances, joint) for joint in path.T])

    # The part of `step` that is not along the path carries the arm off it, and then fades out.
    # It keeps 60% of its speed per tick, and 1.5 × (1 − 0.6^tick) is the sum of that series.
    tick = np.arange(1, len(targets) + 1)[:, None]
    return targets + sideways_step * 1.5 * (1 - 0.6**tick) * (1 - tick / len(targets))
