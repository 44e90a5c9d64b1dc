"""How a policy is run: one cell of a grid, or what a profile deploys."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from vlatune.control.phases import Phases
from vlatune.errors import InputError
from vlatune.flow.noise import Noise
from vlatune.flow.solvers import SolverConfig
from vlatune.spec import PolicySpec

KNOBS = ("s", "N", "solver", "noise", "delay", "join", "K", "select", "correct", "phases")
ALWAYS_STORED = KNOBS[:4]


def short_name(value: Any) -> Any:
    """A function's name without its folder, and any other knob's value as it is."""
    return Path(value).name if ".py:" in str(value) else value


class BatchKey(NamedTuple):
    """What decides the cost of asking the policy, and so which requests can share a batch."""

    solver_config: SolverConfig
    K: int = 1
    is_guided: bool = False


class PhaseSetting(NamedTuple):
    """The knobs in force for one chunk."""

    phase: str | None
    s: int
    call: BatchKey


@dataclass(frozen=True)
class Setting:
    """Stored runs leave defaults out, so these must never change."""

    s: int
    N: int
    solver: str = "euler"
    noise: str = "fresh"
    delay: int = 0  # control steps from an observation to its chunk
    join: str = "splice"
    K: int = 1  # candidates
    select: str = "medoid"
    correct: str | None = None  # file.py:function
    phases: Phases | None = None
    is_measured: bool = False  # the delay is this setting's own latency
    code: str = ""  # a hash of the user's functions that it names

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        phases = Phases.parse(values["phases"]) if "phases" in values else None
        return cls(**{**values, "phases": phases})

    def stored(self) -> dict[str, Any]:
        """As JSON can hold it."""
        values = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.name in ALWAYS_STORED or getattr(self, field.name) != field.default
        }
        if self.phases:
            values["phases"] = self.phases.model_dump(exclude_defaults=True)
        return values

    def knobs(self) -> dict[str, Any]:
        """As tables show them."""
        return dict(self._knobs)

    @cached_property
    def _knobs(self) -> dict[str, Any]:
        values = {knob: getattr(self, knob) for knob in KNOBS}
        return values | {"phases": self.phases and self.phases.label}

    def __str__(self) -> str:
        """s and N, and each other knob that is not at its default."""
        usual = Setting(0, 0).knobs()
        knobs = self.knobs().items()
        return " ".join(
            f"{knob}={short_name(value)}" for knob, value in knobs if value != usual[knob]
        )

    @cached_property
    def solver_config(self) -> SolverConfig:
        return SolverConfig(self.N, self.solver)

    @cached_property
    def phase_settings(self) -> tuple[PhaseSetting, ...]:
        """The usual one, then each phase's."""
        usual = PhaseSetting(None, self.s, BatchKey(self.solver_config, self.K, self.join == "rtc"))
        others = [
            PhaseSetting(
                phase.name,
                phase.s or self.s,
                usual.call._replace(
                    solver_config=SolverConfig(phase.N or self.N, phase.solver or self.solver)
                ),
            )
            for phase in (self.phases.phases if self.phases else ())
        ]
        return usual, *others

    def steps_between_calls(self, s: int) -> int:
        """One chunk is awaited at a time, so the old one runs on through a delay longer than s."""
        return s if self.join == "wait" else max(s, self.delay)

    @property
    def nfe_per_step(self) -> float:
        return self.solver_config.nfe / self.steps_between_calls(self.s)

    @property
    def unusual_knobs(self) -> int:
        """How many, besides s, N and the delay, are not as they would be if left out."""
        usual = Setting(self.s, self.N, delay=self.delay).knobs()
        return sum(value != usual[knob] for knob, value in self.knobs().items())

    @property
    def noise_mode(self) -> Noise:
        return Noise.parse(self.noise)

    def require_fit(self, policy: PolicySpec) -> None:
        """Refuse what could not run as stated."""
        H, longest = policy.horizon, max(phase_setting.s for phase_setting in self.phase_settings)
        if longest > H:
            raise InputError(
                f"s={longest} is longer than the policy's chunk of H={H} actions. "
                f"Choose s from 1 to {H}."
            )
        must_hold = self.join == "wait" or max(longest, self.delay) + self.delay > H
        if self.delay and must_hold and policy.action_kind is None:
            raise InputError(
                f"At {self} the robot must stand still while it waits for a chunk, and nothing "
                "says how. Give --action-kind position if an action is a target, or delta if it is "
                "a change or a velocity; or state action_kind in the card or a spec."
            )
        for phase in self.phases.phases if self.phases else ():
            if phase.gripper_within and not policy.gripper:
                raise InputError(f"The phase {phase.name!r} needs a policy that has a `gripper`.")
            if policy.state_dim and any(rule.index >= policy.state_dim for rule in phase.state):
                raise InputError(
                    f"The phase {phase.name!r} reads past the state's {policy.state_dim} numbers, "
                    "which are counted from 0."
                )
