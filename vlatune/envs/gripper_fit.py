"""Refuses a policy whose training data gave the gripper other values than the environment takes.

Data sets disagree: for LIBERO, some have −1 (open) to +1 (closed) and others 1 (open) to 0
(closed). A policy trained on the second kind runs with no error, and never opens the gripper.

An environment states its own values in its `action_meaning`, as in "gripper (0 open, 1 closed)".
Values are compared as closures, which run from 0 (open) to 1 (closed) in any environment.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from vlatune.envs.base import NamedEnv
from vlatune.errors import InputError
from vlatune.spec import PolicySpec

NUMBER = r"([-+]?\d+(?:\.\d+)?)"
STATED_VALUES = re.compile(rf"gripper \({NUMBER} open, {NUMBER} closed\)", re.IGNORECASE)

# These limits are closures. They are loose, because a gripper need not use its whole travel.
MAX_OVERSHOOT = 0.5  # beyond either end
MAX_STD = 0.75  # values between the ends have at most 0.5
NEVER_OPEN = 0.45  # a gripper that stays above this never gets clearly past the middle
TOLERANCE = 0.02


class GripperValues(NamedTuple):
    """The actions that open and close an environment's gripper."""

    open: float
    closed: float

    def closure(self, action: float) -> float:
        """Return where `action` lies between open (0) and closed (1)."""
        return (action - self.open) / (self.closed - self.open)


ROBOTWIN_VALUES = GripperValues(open=1, closed=0)  # its action_meaning names only the first


def require_gripper_fit(policy: PolicySpec, env: NamedEnv) -> None:
    """Raise an InputError if the policy's statistics cannot be in the environment's convention.

    The two must have actions of one size. Statistics cannot show that open and closed are swapped.
    """
    values = _gripper_values(env)
    if values is None:
        return
    indices = list(env.spec.gripper) or [env.spec.action_dim - 1]
    misfits = [index for index in indices if not _can_fit(_statistics_of(policy, index), values)]
    if not misfits:
        return
    statistics = _statistics_of(policy, misfits[0])
    figures = " and ".join(f"{name} {value:.3g}" for name, value in statistics.items())
    raise InputError(
        f"The policy does not fit {env.name}, whose gripper takes {values.open:g} to open and "
        f"{values.closed:g} to close: by the checkpoint's statistics, action {misfits[0]} has "
        f"{figures}. Its training data used other values. Look up which opened and which "
        "closed the gripper there, and convert them in a card. If they were 1 and 0, write "
        f"gripper = {indices} and convert_gripper = {{ model = {{ open = 1, closed = 0 }}, "
        f"robot = {{ open = {values.open:g}, closed = {values.closed:g} }} }}."
    )


def _statistics_of(policy: PolicySpec, index: int) -> dict[str, float]:
    """Return the statistics of one action number by name, or none if any is unknown."""
    statistics = {}
    for name, per_action in policy.action_statistics.items():
        value = per_action[index]
        if value is None:
            return {}
        statistics[name] = value
    return statistics


def _gripper_values(env: NamedEnv) -> GripperValues | None:
    """Return the environment's values, or None unless it states both them and where they go."""
    if env.name.partition(":")[0] == "robotwin":
        return ROBOTWIN_VALUES
    meaning = (env.spec.action_meaning or "").replace("−", "-").strip()
    stated = STATED_VALUES.search(meaning)
    if not stated or not (env.spec.gripper or stated.end() == len(meaning)):
        return None
    values = GripperValues(float(stated[1]), float(stated[2]))
    return None if values.open == values.closed else values


def _can_fit(statistics: Mapping[str, float], values: GripperValues) -> bool:
    """Return whether one action number's statistics could come from data that uses `values`."""
    if not statistics:
        return True
    if "low" in statistics:
        least, most = sorted(values.closure(statistics[name]) for name in ("low", "high"))
        if least < -MAX_OVERSHOOT or most > 1 + MAX_OVERSHOOT:
            return False
        is_always_closed = abs(least - 1) < TOLERANCE
        return least < NEVER_OPEN or is_always_closed

    mean = values.closure(statistics["mean"])
    std = statistics["std"] / abs(values.closed - values.open)
    if not -MAX_OVERSHOOT <= mean <= 1 + MAX_OVERSHOOT or std > MAX_STD:
        return False
    # A mean and a deviation give the range only of a gripper that has two values, which is how one
    # that goes by the action's sign is commanded.
    if values.open != -values.closed or mean > 1 - TOLERANCE:
        return True
    # Data that is either closed or at `least` has the variance (1 − mean) × (mean − least).
    least = mean - std**2 / (1 - mean)
    return least < NEVER_OPEN
