"""Other knobs for parts of a task, and the rules that say when."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from vlatune.config import StrictModel, int_range
from vlatune.control.knobs import Horizon, SolverName, Steps
from vlatune.spec import Array

Tick = Annotated[int, int_range(0, 10**9)]
MAX_PHASES = 32


class StateRule(StrictModel):
    index: Annotated[int, int_range(0, 100_000)]
    above: float | None = None
    below: float | None = None

    @model_validator(mode="after")
    def _needs_a_bound(self) -> Self:
        if self.above is None and self.below is None:
            raise ValueError("a rule on the state needs `above` or `below`.")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise ValueError(f"nothing is above {self.above:g} and below {self.below:g}.")
        return self

    def holds(self, state: Array) -> bool:
        value = float(np.float32(state[self.index]))  # as a policy, and so a client, has it
        return (self.above is None or value > self.above) and (
            self.below is None or value < self.below
        )


class Phase(StrictModel):
    """A knob that is left out keeps its usual value. With no rule, it is chosen only by name."""

    name: str
    s: Horizon | None = None
    N: Steps | None = None
    solver: SolverName | None = None
    from_step: Tick | None = None
    until_step: Tick | None = None
    state: tuple[StateRule, ...] = ()
    gripper_within: Annotated[int, int_range(1, 100_000)] | None = None  # steps
    gripper_change: float = Field(0.5, gt=0)  # in the action's units

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if not self.covers(first := self.from_step or 0):
            raise ValueError(f"no step is from {first} and before until_step, {self.until_step}.")
        return self

    @property
    def has_rule(self) -> bool:
        return bool(self.state) or {self.from_step, self.until_step, self.gripper_within} != {None}

    def covers(self, step: int) -> bool:
        return (self.from_step or 0) <= step and (self.until_step is None or step < self.until_step)

    def holds(self, step: int, state: Array, gripper: Array) -> bool:
        """`gripper` [1 + n, G] is the last action's, then those of the n planned ones."""
        return (
            self.has_rule
            and self.covers(step)
            and all(rule.holds(state) for rule in self.state)
            and (self.gripper_within is None or self.steps_to_window(gripper) == 0)
        )

    def steps_to_window(self, gripper: Array) -> int | None:
        """Actions to go until the gripper's change is imminent; None if none is planned."""
        changed = (np.abs(gripper[1:] - gripper[:1]) > self.gripper_change).any(axis=1)
        if self.gripper_within is None or not changed.any():
            return None
        return max(int(changed.argmax()) + 1 - self.gripper_within, 0)


class Phases(StrictModel):
    label: str
    phases: tuple[Phase, ...] = Field(max_length=MAX_PHASES)
    function: str | None = None  # file.py:name, which is asked before the rules

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if len({phase.name for phase in self.phases}) < len(self.phases):
            raise ValueError("each phase needs a name of its own.")
        return self
