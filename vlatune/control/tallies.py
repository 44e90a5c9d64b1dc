"""What is counted of an episode, as sums that add up over episodes."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from vlatune.control.scheduler import HELD, Scheduler
from vlatune.spec import Array, PolicySpec

MOTION = (
    "seams",
    "seam_change",
    "inner_steps",
    "inner_change",
    "axis_steps",
    "reversals",
    "held_steps",
)


def phase_key(phase: str | None) -> str:
    """The tally of a phase's replans."""
    return f"replans in {phase}"


def episode_tallies(scheduler: Scheduler, actions: Array) -> dict[str, float]:
    """`actions` are those that were executed."""
    policy, found = scheduler.policy, dict[str, float]()
    if scheduler.safety_filter:  # they are its joint targets, whatever the policy's actions were
        size, gripper = actions.shape[1], (actions.shape[1] - 1,) * bool(policy.gripper)
        policy = dataclasses.replace(
            policy, action_dim=size, gripper=gripper, action_kind="position"
        )
        found |= scheduler.safety_filter.tallies
    found |= {phase_key(phase): count for phase, count in scheduler.replans.items() if phase}
    return found | motion_tallies(actions, scheduler.sources, policy)


def motion_tallies(
    actions: Array, sources: Sequence[tuple[int, int]], policy: PolicySpec
) -> dict[str, float]:
    """`sources` says which chunk each action [steps, A] came from, as the scheduler has it."""
    source = np.repeat(*np.array(sources).T)[: len(actions)]
    arm = np.delete(actions, policy.gripper, axis=1).astype(np.float64)
    changes = np.diff(arm, axis=0)
    sizes = np.sqrt(np.square(changes).sum(axis=1))
    is_acting = source[1:] != HELD
    is_seam = (source[1:] != source[:-1]) & is_acting
    is_inner = ~is_seam & is_acting
    directions = np.sign(arm if policy.action_kind == "delta" else changes)
    moving = [axis[axis != 0] for axis in directions.T]  # a pause does not reset the direction
    return {
        "seams": int(is_seam.sum()),
        "seam_change": float(sizes[is_seam].sum()),
        "inner_steps": int(is_inner.sum()),
        "inner_change": float(sizes[is_inner].sum()),
        "axis_steps": directions.size,
        "reversals": sum(int((axis[1:] != axis[:-1]).sum()) for axis in moving),
        "held_steps": int((source == HELD).sum()),
    }


def seam_jump(sums: Mapping[str, float]) -> float | None:
    """The mean change across a chunk boundary, over the mean change inside a chunk."""
    if not sums["seams"] or not sums["inner_change"]:
        return None
    return sums["seam_change"] / sums["seams"] / (sums["inner_change"] / sums["inner_steps"])


def reversal_rate(sums: Mapping[str, float]) -> float | None:
    return sums["reversals"] / sums["axis_steps"] if sums["axis_steps"] else None


def counts_of(tallies: Mapping[str, float]) -> dict[str, float]:
    """Those that are reported as they are."""
    return {key: n for key, n in tallies.items() if key not in (*MOTION, "steps", "replans")}
