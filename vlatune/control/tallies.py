"""Per-episode counters ("tallies"), and the smoothness metrics that are computed from them.

Every tally is a sum, so the tallies of many episodes can be added together. A "seam" is a step at
which the robot starts on a new chunk, or resumes after holding still.

A phase is a stage of a task, such as approach or grasp, with settings of its own.
In shapes, A stands for the number of action dimensions.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from vlatune.actions import ActionSpace
from vlatune.arrays import Array
from vlatune.control.scheduler import HELD, Scheduler
from vlatune.spec import PolicySpec

# These keys are stored with every episode. A "change" is the Euclidean distance between two
# consecutive actions, without the gripper.
MOTION_TALLIES = (
    "seams",  # the number of seams
    "seam_change",  # the total change at those steps
    "inner_steps",  # the number of steps inside a chunk
    "inner_change",  # the total change at those steps
    "axis_steps",  # the number of steps times the number of arm dimensions
    "reversals",  # how many of those reversed their direction of motion
    "held_steps",  # the number of steps spent holding still
)


def phase_key(phase: str | None) -> str:
    """Return the key of the tally that counts the chunks requested during a phase."""
    return f"replans in {phase}"


def episode_tallies(scheduler: Scheduler, actions: Array) -> dict[str, float]:
    """Return the tallies of a finished episode, given the `actions` [steps, A] that it executed."""
    policy = scheduler.policy
    tallies: dict[str, float] = {}
    if scheduler.safety_filter:
        tallies |= scheduler.safety_filter.tallies
        # Whatever the policy's actions are, the filter outputs one target per joint.
        action_dim = actions.shape[1]
        gripper = policy.actions.gripper
        if gripper and action_dim != policy.action_dim:  # Cartesian actions; the gripper stays last
            gripper = (action_dim - 1,)
        joint_targets = ActionSpace(action_dim, action_kind="position", gripper=gripper)
        policy = policy.with_actions(joint_targets)
    for phase, count in scheduler.replans.items():
        if phase:
            tallies[phase_key(phase)] = count
    return tallies | motion_tallies(actions, scheduler.sources, policy)


def motion_tallies(
    actions: Array, sources: Sequence[tuple[int, int]], policy: PolicySpec
) -> dict[str, float]:
    """Return the `MOTION_TALLIES` of `actions` [steps, A].

    `sources` says where they came from: (chunk number or HELD, step count) pairs, in order. HELD
    marks steps spent holding still.
    """
    chunk_numbers, counts = np.array(sources).T
    # The episode may have ended before the last actions that the scheduler gave were executed.
    chunk_of_step = np.repeat(chunk_numbers, counts)[: len(actions)]
    is_acting = chunk_of_step[1:] != HELD
    is_seam = (chunk_of_step[1:] != chunk_of_step[:-1]) & is_acting
    is_inner = ~is_seam & is_acting

    arm_actions = policy.actions.without_gripper(actions).astype(np.float64)
    changes = np.diff(arm_actions, axis=0)
    change_sizes = np.sqrt(np.square(changes).sum(axis=1))

    directions = np.sign(arm_actions if policy.actions.action_kind == "delta" else changes)
    reversals = 0
    for axis_directions in directions.T:
        moving = axis_directions[axis_directions != 0]  # a pause does not reset the direction
        reversals += int((moving[1:] != moving[:-1]).sum())

    return {
        "seams": int(is_seam.sum()),
        "seam_change": float(change_sizes[is_seam].sum()),
        "inner_steps": int(is_inner.sum()),
        "inner_change": float(change_sizes[is_inner].sum()),
        "axis_steps": directions.size,
        "reversals": reversals,
        "held_steps": int((chunk_of_step == HELD).sum()),
    }


def seam_jump(sums: Mapping[str, float]) -> float | None:
    """Return the mean change at a seam divided by the mean change inside a chunk.

    A value near 1 means that chunks join smoothly. The result is None where it is undefined.
    """
    if not sums["seams"] or not sums["inner_change"]:
        return None
    mean_seam_change = sums["seam_change"] / sums["seams"]
    mean_inner_change = sums["inner_change"] / sums["inner_steps"]
    return mean_seam_change / mean_inner_change


def reversal_rate(sums: Mapping[str, float]) -> float | None:
    """Return the reversals of direction per step and arm dimension, or None with no steps."""
    return sums["reversals"] / sums["axis_steps"] if sums["axis_steps"] else None


def reported_counts(tallies: Mapping[str, float]) -> dict[str, float]:
    """Return the tallies that reports show as plain counts, such as the safety filter's vetoes.

    The others, such as "replans" (the number of chunks requested), appear only through the metrics
    that are computed from them.
    """
    metric_inputs = (*MOTION_TALLIES, "steps", "replans")
    return {key: count for key, count in tallies.items() if key not in metric_inputs}
