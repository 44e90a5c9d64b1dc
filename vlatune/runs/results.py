"""A run's figures, all derived from its store."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlatune.control.knob_table import KnobValues
from vlatune.control.setting import Setting
from vlatune.control.tallies import counts_of, phase_key, reversal_rate, seam_jump
from vlatune.runs.metadata import RunMetadata
from vlatune.runs.store import Outcomes, Store
from vlatune.spec import Array
from vlatune.stats.interaction import Interaction
from vlatune.stats.intervals import design_effect, success_rate


@dataclass(frozen=True)
class TaskResult:
    task: str
    episodes: int
    successes: int
    steps_to_success: float | None  # the mean, over solved episodes
    counts: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class CellResult(KnobValues):
    """One cell's knobs and results.

    docs/metrics.md defines each figure. Rates are fractions, and intervals are 95%.
    """

    # These knobs have another type here. N and solver are None if the policy has no such knob.
    N: int | None  # type: ignore[assignment]
    solver: str | None  # type: ignore[assignment]
    phases: str | None  # type: ignore[assignment]  # their label

    episodes: int
    successes: int
    success: float
    success_ci: tuple[float, float]
    reward: float
    latency_ms: float
    ms_per_step: float
    nfe_per_step: float | None
    joules_per_step: float | None
    first_action_ms: float | None
    spread: float | None
    seam_jump: float | None
    reversal_rate: float | None
    starved: float
    counts: Mapping[str, float]  # the safety layer's, the phases' and the environment's own
    tasks: tuple[TaskResult, ...]


@dataclass(frozen=True)
class GridResult:
    run: Path
    cells: tuple[CellResult, ...]
    interaction: Interaction | None  # needs two values of s and two of N
    verdict: str
    protocol: Mapping[str, Any]
    engine: str | None  # what ran a VLA's network

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {**dataclasses.asdict(self), "run": str(self.run)}


class Cost(NamedTuple):
    latency_ms: float
    ms_per_step: float
    nfe_per_step: float | None
    joules_per_step: float | None


class RunResults:
    """The first `episodes` of each of `tasks` that the store has, less those in `left_out`."""

    def __init__(
        self,
        store: Store,
        tasks: Sequence[str],
        episodes: int,
        left_out: Mapping[tuple[Setting, str], Collection[int]] | None = None,
    ) -> None:
        self.store, self.tasks, self.episodes = store, tasks, episodes
        self._left_out = left_out or {}
        self.facts = RunMetadata(store)
        self.about = self.facts.about()
        distinct = min(self.about.starts or episodes, episodes)
        task, index = np.indices((len(tasks), episodes))
        self.starts = task * distinct + index % distinct  # equal where a start repeats
        self._outcomes: dict[Setting, Outcomes] = {}

    def outcomes(self, cell: Setting) -> Outcomes:
        if cell not in self._outcomes:
            self._outcomes[cell] = self.store.outcomes(cell, self.tasks, self.episodes)
            for row, task in enumerate(self.tasks):
                for part in self._outcomes[cell]:
                    part[row, list(self._left_out.get((cell, task), ()))] = 0
        return self._outcomes[cell]

    def rewards(self, cell: Setting) -> Iterator[Array]:
        for task, episodes in self._episodes_by_task(cell):
            yield from self.store.rewards(cell, task, episodes)

    def _episodes_by_task(self, cell: Setting) -> Iterator[tuple[str, set[int]]]:
        for task, stored in zip(self.tasks, self.outcomes(cell).stored, strict=True):
            yield task, set(np.flatnonzero(stored).tolist())

    def knobs(self, cell: Setting) -> dict[str, Any]:
        absent = {"N", "solver"} & set(self.about.fixed)
        return cell.knobs() | dict.fromkeys(absent)

    def cost(self, cell: Setting, tallies: Mapping[str, float] | None = None) -> Cost:
        """Phases count by their share of the replans in `tallies`."""
        counts = [
            (tallies or {}).get(phase_key(phase_setting.phase), 0)
            for phase_setting in cell.phase_settings
        ]
        counts[0] = (tallies or {}).get("replans", 1) - sum(counts)
        shares = np.array(counts) / sum(counts)
        latency_ms = float(
            shares
            @ [
                self.facts.call(phase_setting.call).typical_ms
                for phase_setting in cell.phase_settings
            ]
        )
        steps = float(
            shares
            @ [cell.steps_between_calls(phase_setting.s) for phase_setting in cell.phase_settings]
        )
        if cell.phases and tallies:  # a chunk may be cut short before the gripper moves
            steps = min(steps, (tallies["steps"] - tallies["held_steps"]) / tallies["replans"])
        timings = [self.facts.call(phase_setting.call) for phase_setting in cell.phase_settings]
        nfe: list[Any] = [timed.nfe for timed in timings]
        joules: list[Any] = [timed.joules for timed in timings]
        amortized = (None if None in one else float(shares @ one) / steps for one in (nfe, joules))
        return Cost(latency_ms, latency_ms / steps, *amortized)

    def tallies(self, cell: Setting) -> dict[str, float]:
        return _summed(self.store.tallies(cell, *one) for one in self._episodes_by_task(cell))

    def summary(self, cell: Setting) -> CellResult:
        sums = [self.store.tallies(cell, *one) for one in self._episodes_by_task(cell)]
        outcomes, tallies = self.outcomes(cell), _summed(sums)
        won = outcomes.success[outcomes.stored]
        rate = success_rate(
            int(won.sum()), won.size, design_effect(won, self.starts[outcomes.stored])
        )
        by_task = zip(
            self.tasks, outcomes.stored, outcomes.success, outcomes.steps, sums, strict=True
        )
        return CellResult(
            **self.knobs(cell),
            episodes=won.size,
            successes=int(won.sum()),
            success=rate.value,
            success_ci=(rate.low, rate.high),
            reward=float(outcomes.reward[outcomes.stored].mean()),
            **self.cost(cell, tallies)._asdict(),
            first_action_ms=self.facts.call(cell.phase_settings[0].call).first_action_ms,
            spread=self.facts.spread(cell),
            seam_jump=seam_jump(tallies),
            reversal_rate=reversal_rate(tallies),
            starved=tallies["held_steps"] / tallies["steps"],
            counts=counts_of(tallies),
            tasks=tuple(_task_result(*row) for row in by_task),
        )

    def paired(self, cells: Sequence[Setting]) -> tuple[dict[Setting, Array], Array]:
        """Each cell's successes on the episodes that all of them have, and their starts."""
        shared = np.logical_and.reduce([self.outcomes(cell).stored for cell in cells])
        return {cell: self.outcomes(cell).success[shared] for cell in cells}, self.starts[shared]


def _task_result(
    task: str, stored: Array, solved: Array, steps: Array, sums: Mapping[str, float]
) -> TaskResult:
    mean_steps = float(steps[solved].mean()) if solved.any() else None
    return TaskResult(task, int(stored.sum()), int(solved.sum()), mean_steps, counts_of(sums))


def _summed(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total = Counter[str]()
    for part in parts:
        total.update(part)
    return dict(total)
