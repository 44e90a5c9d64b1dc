"""The planner that franka-reach is timed against, and that its policy learns from."""

import itertools
import math

import numpy as np

from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.franka.limits import JointLimits
from vlatune.robot.paths import Motion, follow
from vlatune.spec import Array

CLEARANCE = 0.05  # metres
CRUISE, RAMP = 0.85, 0.6  # shares of the limits on speed and on its change
DETOURS = np.array(  # upward and outward, in metres
    [
        (size * math.cos(angle), size * math.sin(angle))
        for size, angle in itertools.product(np.arange(0.06, 0.37, 0.05), np.linspace(-1.6, 1.6, 5))
    ]
)
U = np.linspace(0, 1, 25)[:, None]


def posture(tip: Array) -> Array:
    """The joints that put the tip there, with the arm in one plane and the hand pointing down."""
    out, up = math.hypot(tip[0], tip[1]) - 0.088, tip[2] + 0.2104 - 0.333  # shoulder to wrist
    upper, fore, span = math.hypot(0.316, 0.0825), math.hypot(0.384, 0.0825), math.hypot(out, up)

    def off_line(own: float, other: float) -> float:
        return math.acos(min(max((own**2 + span**2 - other**2) / (2 * own * span), -1), 1))

    turn, lean = math.atan2(tip[1], tip[0]), math.atan2(out, up)
    shoulder = lean - off_line(upper, fore) - math.atan2(0.0825, 0.316)
    wrist = lean + off_line(fore, upper) + math.atan2(0.0825, 0.384)
    return np.array([turn, shoulder, 0, shoulder - wrist, 0, wrist, turn + math.pi / 4])


def plan(body: CollisionModel, limits: JointLimits, start: Motion, goal: Array) -> Array | None:
    """Targets [n, 7] to rest at `goal`: straight in joint space, or by the least detour."""
    first, last = start.target, posture(goal)
    wanted = min(CLEARANCE, *body.clearances(np.array([first, last])) - 0.002)

    def is_clear(path: Array) -> bool:
        is_within = bool(((limits.low < path) & (path < limits.high)).all())
        return is_within and all(body.clearances(path[k::4]).min() >= wanted for k in (0, 2, 1, 3))

    path, middle = first + U * (last - first), (first + last) / 2
    if not is_clear(path):
        centre = body.tip(middle)
        ways = np.array([[0, 0, 1], [*centre[:2] / np.linalg.norm(centre[:2]), 0]])
        bulges = [posture(centre + detour @ ways) - posture(centre) for detour in DETOURS]
        paths = sorted((path + 4 * U * (1 - U) * bulge for bulge in bulges), key=length)
        if (found := next(filter(is_clear, paths), None)) is None:
            return None
        path = found
    steps, _ = follow(start, _timed(path, start.step, limits)[None], "joint_position", limits, body)
    return first + steps[0].cumsum(axis=0)


def length(path: Array) -> float:
    """In joint space."""
    return float(np.linalg.norm(np.diff(path, axis=0), axis=1).sum())


def _timed(path: Array, step: Array, limits: JointLimits) -> Array:
    """A trapezoid of speed along `path`, which takes over from `step`."""
    ticks = np.append(0, (np.abs(np.diff(path, axis=0)) / limits.step).max(axis=1).cumsum())
    ahead = (path[1] - path[0]) / max(ticks[1], 1e-9)  # one tick at full speed
    ramp = RAMP * float(np.max(limits.change / limits.step))
    speed = float(np.clip(step @ ahead / max(ahead @ ahead, 1e-12), 0, CRUISE))
    drift, done = step - speed * ahead, [0.0]
    while (left := ticks[-1] - done[-1]) > 1e-9 or len(done) < 4:
        speed = min(
            CRUISE, speed + ramp, math.sqrt(2 * ramp * max(left, 0) + ramp**2 / 4) - ramp / 2
        )
        done.append(done[-1] + min(max(speed, ramp), left))
    along = np.transpose([np.interp(done[1:], ticks, joint) for joint in path.T])
    count = np.arange(1, len(along) + 1)[:, None]
    return along + drift * 1.5 * (1 - 0.6**count) * (1 - count / len(along))  # it dies away
