"""What decides the next action. It has no clock, thread or I/O: its caller supplies the time.

A sweep and a robot's client drive it alike. When a replan `is_due`, the caller sends `replan()` to
the policy, goes on with `take` for as long as the answer is delayed, and then calls `receive`.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np

from vlatune.control.candidates import Score, apply_correction, built_in_score, rank_candidates
from vlatune.control.knobs import SELECTORS
from vlatune.control.setting import BatchKey, PhaseSetting, Setting
from vlatune.errors import unknown_name_error
from vlatune.flow.guidance import RtcTarget, make_rtc_target
from vlatune.plugins import import_function, source_hash
from vlatune.spec import Array, PolicySpec

HELD = 0  # in place of a chunk's number

# From the step, the state [D] and the actions [m, A] that are still planned, to a name or None.
ChoosePhase = Callable[[int, Array, Array], str | None]


# From candidates [K, H, A] and the state [D] that they answer, to others of that shape.
Correct = Callable[[Array, Array], Array]


class SafetyFilter(Protocol):
    """A safety layer. Its own targets are what gets executed."""

    tallies: Counter[str]

    def choose(self, candidates: Array) -> tuple[int, int]:
        """From [K, n, A], best first: the one to run, and how many of its actions; maybe none."""

    def advance(self, count: int) -> Array: ...


class Hooks(NamedTuple):
    """The user's functions."""

    score: Score | None = None
    choose_phase: ChoosePhase | None = None
    correct: Correct | None = None

    @staticmethod
    def names(setting: Setting) -> tuple[str | None, ...]:
        score = None if setting.select in SELECTORS else setting.select
        return score, setting.phases.function if setting.phases else None, setting.correct

    @classmethod
    def of(cls, setting: Setting) -> Self:
        return cls(*(import_function(name) if name else None for name in cls.names(setting)))

    def source_hash(self) -> str:
        sources = [source_hash(function) for function in self if function]
        return hashlib.sha256("".join(sources).encode()).hexdigest()[:16] if sources else ""


class Replan(NamedTuple):
    """Chunks to sample from the present observation."""

    call: BatchKey
    noise: Array  # [K, *noise_shape]
    rtc_target: RtcTarget | None
    past_actions: Array | None = None  # [spec.past_actions, A]


class Scheduler:
    """One episode's control. It observes every s actions, or as often as the delay lets it."""

    def __init__(
        self,
        setting: Setting,
        policy: PolicySpec,
        episode: tuple[int, str, int],
        hooks: Hooks,
        safety_filter: SafetyFilter | None = None,
    ) -> None:
        """`episode` is the seed, the task and the index, which decide the noise."""
        self._setting, self.policy, self._choose_phase = setting, policy, hooks.choose_phase
        self._correct, self.safety_filter = hooks.correct, safety_filter
        self._noise = setting.noise_mode.draws((setting.K, *policy.noise_shape), *episode)
        self._score = hooks.score or built_in_score(setting.select, policy.gripper)
        self._chunk: Array = np.empty((0, policy.action_dim), np.float32)
        self._last: Array = self._chunk  # the latest action, once there is one: [1, A]
        self._acted: Array = np.full((policy.past_actions, policy.action_dim), np.nan, np.float32)
        self._position = self._due_at = self._asked_at = 0  # indices into the chunk
        self._chunks_received = 0
        self.is_waiting = False
        self.step = 0
        self.sources: list[tuple[int, int]] = []  # of all actions: (chunk's number or HELD, count)
        self.replans: Counter[str | None] = Counter()  # by phase

    @property
    def is_due(self) -> bool:
        return not self.is_waiting and self._position >= self._due_at

    @property
    def delay(self) -> int:
        """The steps that the awaited chunk takes. The episode begins only with the first."""
        return self._setting.delay if self._chunks_received else 0

    @property
    def queued(self) -> int:
        """The actions that `take` can give before it must stop, or hold."""
        if self.is_waiting:
            return 0 if self._setting.join == "wait" else len(self._chunk) - self._position
        return max(self._due_at - self._position, 0)

    def replan(self, state: Array, phase: str | None = None) -> Replan:
        """What to ask of the policy. `phase` overrules the setting's own choice."""
        self._stage = phase_setting = self._choose_stage(state, phase)
        self._state, self._asked_at, self.is_waiting = state, self._position, True
        self.replans[phase_setting.phase] += 1
        rtc_target = None
        if phase_setting.call.is_guided:
            shape = self.policy.horizon, self.policy.action_dim
            rtc_target = make_rtc_target(
                self._chunk[self._position :][: self.delay + _fade(phase_setting.s)],
                self.delay,
                shape,
            )
        return Replan(
            phase_setting.call,
            next(self._noise),
            rtc_target,
            self._acted if len(self._acted) else None,
        )

    def receive(self, candidates: Array) -> None:
        """Take over with one of [K, H, A], skipping as many actions as ran meanwhile."""
        consumed, plan = self._position - self._asked_at, self._chunk[self._position :]
        s, state = self._stage.s, np.asarray(self._state, np.float32)
        if self._correct:
            candidates = apply_correction(self._correct, candidates, state)
        order: Array = np.zeros(1, int)
        if len(candidates) > 1:
            window = candidates[:, consumed : consumed + max(s, consumed)]
            order = rank_candidates(self._score, window, state, plan if len(plan) else self._last)
        chunks = candidates[order if self.safety_filter else order[:1]]
        if self._setting.join == "blend":
            self._blend(plan[: _fade(s)], chunks[:, consumed:])
        chunk = chunks[0]
        if self.safety_filter:
            runs_on = self._setting.delay * (self._setting.join != "wait")  # into the next delay
            best, ticks = self.safety_filter.choose(
                chunks[:, consumed : max(s, consumed) + runs_on]
            )
            chunk = chunks[best, : consumed + max(ticks, 1)]  # a stop, too, takes a tick
        self._chunk, self._position, self._due_at = chunk, consumed, min(s, len(chunk))
        self._chunks_received += 1
        self.is_waiting = False
        if self._setting.phases:
            self._look_before_gripping()

    def take(self, most: int) -> Array:
        """Actions [n, A]: `most` while a chunk is awaited, and otherwise until a replan is due."""
        count = min(most, self.queued)
        actions = self._chunk[self._position : self._position + count]
        if count:
            self._position += count
            self._last = actions[-1:]
            self.sources.append((self._chunks_received, count))
        if self.is_waiting and count < most:
            self._last = self.policy.actions.hold_still(self._last)
            actions = np.concatenate([actions, self._last.repeat(most - count, axis=0)])
            self.sources.append((HELD, most - count))
        self.step += len(actions)
        if kept := len(self._acted):
            self._acted = np.concatenate([self._acted, actions])[-kept:]
        return (
            self.safety_filter.advance(len(actions)).astype(np.float32)
            if self.safety_filter
            else actions
        )

    def _blend(self, old: Array, chunks: Array) -> None:
        """Fade each in from `old`, in place. A gripper is open or shut, and is never averaged."""
        new = chunks[:, : len(old)]
        _, count, size = new.shape
        share = np.linspace(1, 0, count + 2, dtype=np.float32)[1:-1, None].repeat(size, axis=1)
        share[:, list(self.policy.gripper)] = 0
        new += share * (old[:count] - new)

    def _choose_stage(self, state: Array, name: str | None) -> PhaseSetting:
        phases, phase_settings = self._setting.phases, self._setting.phase_settings
        if name is None and phases is None:
            return phase_settings[0]
        if name is None and self._choose_phase:
            plan = self._chunk[self._position :].copy()
            name = self._choose_phase(self.step, np.array(state, np.float32), plan)
        if name is None and phases:
            gripper = self._gripper_plan()
            name = next((p.name for p in phases.phases if p.holds(self.step, state, gripper)), None)
        for phase_setting in phase_settings:
            if phase_setting.phase == name:
                return phase_setting
        raise unknown_name_error(
            "phase",
            str(name),
            [phase_setting.phase for phase_setting in phase_settings if phase_setting.phase],
        )

    def _look_before_gripping(self) -> None:
        """Cut the chunk short where a phase on the gripper would begin, or s could jump past it."""
        for phase in self._setting.phases.phases if self._setting.phases else ():
            steps = phase.steps_to_window(self._gripper_plan())
            if steps is not None and phase.covers(self.step + steps):
                # If the window is open already, the phase's own s applies to this chunk too.
                due_at = self._position + steps if steps else phase.s or self._due_at
                self._due_at = min(self._due_at, due_at)

    def _gripper_plan(self) -> Array:
        plan = self._chunk[self._position :]
        last = self._last if len(self._last) else plan[:1]
        return np.concatenate([last, plan])[:, list(self.policy.gripper)]


def _fade(s: int) -> int:
    """The steps over which the old chunk gives way. Any longer, and the robot reacts late."""
    return max(s // 4, 2)
