"""How a robot stands still while it waits for a chunk."""

import re

import numpy as np

from vlatune.errors import InputError
from vlatune.spec import Array, PolicySpec


def standing_still(policy: PolicySpec, last: Array) -> Array:
    """The action [1, A] that holds the robot, and its grip, after the action `last`."""
    if policy.action_kind == "position":
        return last
    assert policy.action_kind == "delta", "Setting.require_fit refuses this"
    gripper = gripper_of(policy)
    still = np.zeros_like(last)
    still[:, gripper] = last[:, gripper]
    return still


def might_drop_grip(policy: PolicySpec) -> bool:
    """Whether standing still could send a zero to a gripper that nobody mentioned."""
    if policy.action_kind != "delta" or policy.action_dim == 1 or gripper_of(policy):
        return False
    meaning = policy.action_meaning
    return meaning is None or bool(re.search("grip|grasp|finger|jaw|claw", meaning, re.IGNORECASE))


def require_known_gripper(policy: PolicySpec) -> None:
    if might_drop_grip(policy):
        raise InputError(
            "While it waits for a chunk, this robot is sent zeros except for its gripper, and "
            "nothing says which actions are the gripper's. State `gripper` in the card or the "
            "profile, or pass Client their indices: gripper=[6], or gripper=[] if there is none."
        )


def gripper_of(policy: PolicySpec) -> list[int]:
    """The stated indices, or else the last if the action's meaning ends in "then gripper"."""
    if policy.gripper or policy.action_meaning is None:
        return list(policy.gripper)
    meaning = re.sub(r"\(.*?\)", "", policy.action_meaning.casefold())
    parts = re.split(r"[,;:+]|\bthen\b|\band\b", meaning)
    is_gripper = [
        bool(re.fullmatch(r"((the|a|left|right) )*gripper", part.strip())) for part in parts
    ]
    if any(is_gripper[:-1]):
        raise InputError(
            f"The actions are {policy.action_meaning!r}, and nothing gives the grippers' indices, "
            "so the robot cannot keep its grip while it waits. State `gripper` in the card or spec."
        )
    return [policy.action_dim - 1] if is_gripper[-1] else []
