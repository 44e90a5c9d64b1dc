"""Chooses which steps of a simulated episode to render for a policy that reads earlier ones.

Rendering is most of a simulator's cost. A policy that looks 15 steps back reads two frames per
replan, so only those two are rendered, wherever the steps of later replans are known in advance.

A replan is a request for a new chunk, which comes every s steps. A phase is a stage of a task that
may have its own s. A lag is how many steps before a replan the policy looks.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.setting import Setting
from vlatune.envs.base import Step
from vlatune.spec import PolicySpec


class StepHistory:
    """The rendered steps of one episode that the policy may still read.

    Steps are numbered by how many actions came before them, so the reset is step 0.
    """

    def __init__(
        self, first_step: Step, setting: Setting, policy: PolicySpec, has_safety_filter: bool
    ) -> None:
        self._lags = (*policy.lags, 0)  # oldest first, and then the present
        self._steps = {0: first_step}
        # A history without gaps needs every recent step, whenever the replans come.
        can_skip_steps = policy.history_lags and not has_safety_filter and _has_one_s(setting)
        self._schedule = _replan_steps(setting, policy) if can_skip_steps else None
        self._coming_replans = deque[int]()

    def steps_to_render(self, now: int, next_replan: int) -> list[int]:
        """Return the steps after `now` that some replan may read, the last being `next_replan`."""
        last_reader = next_replan + self._lags[0]  # no later replan looks back this far
        if self._schedule is None:
            return list(range(max(now + 1, next_replan - self._lags[0]), next_replan + 1))
        replans = self._coming_replans
        while not replans or replans[-1] < last_reader:
            replans.append(next(self._schedule))
        assert replans[0] == next_replan, "the rehearsed schedule differs from the episode's"
        read_steps = {replan - lag for replan in replans for lag in self._lags}
        replans.popleft()
        return sorted(number for number in read_steps if now < number <= next_replan)

    def add(self, number: int, step: Step) -> None:
        """Keep a rendered step."""
        self._steps[number] = step

    def observed_at(self, now: int) -> list[Step]:
        """Return the steps that a replan at `now` reads, oldest first, and forget older ones."""
        oldest = now - self._lags[0]
        self._steps = {number: step for number, step in self._steps.items() if number >= oldest}
        return [self._steps[max(now - lag, 0)] for lag in self._lags]


def _has_one_s(setting: Setting) -> bool:
    """Return whether no phase can move a replan, by an s of its own or by watching the gripper."""
    phases = setting.phases.phases if setting.phases else ()
    return all(phase.s in (None, setting.s) and not phase.gripper_within for phase in phases)


def _replan_steps(setting: Setting, policy: PolicySpec) -> Iterator[int]:
    """Yield the step of each replan after the first, by rehearsing a scheduler on blank chunks."""
    timing_only = Setting(s=setting.s, N=1, delay=setting.delay, join=setting.join)
    noise_key = (0, "", 0)  # any seed, task and episode will do, since the noise is never used
    scheduler = Scheduler(timing_only, policy, noise_key, Hooks())
    blank_state = np.zeros(0, np.float32)
    blank_chunk = np.zeros((1, policy.horizon, policy.action_dim), np.float32)
    while True:
        scheduler.replan(blank_state)
        scheduler.take(scheduler.delay)
        scheduler.receive(blank_chunk)
        scheduler.take(policy.horizon)
        yield scheduler.step
