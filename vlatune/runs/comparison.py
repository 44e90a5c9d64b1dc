"""Which of a run's cells to use, and why. The terminal and the page both say what this says."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlatune.control.setting import Setting
from vlatune.runs.coverage import coverage_of
from vlatune.runs.results import CellResult, RunResults
from vlatune.runs.store import Store
from vlatune.stats.interaction import edge_note
from vlatune.stats.intervals import Estimate, contrast, student_interval
from vlatune.stats.race import best_cell

MAX_TASKS_NAMED = 10


class Difference(NamedTuple):
    """A cell less its baseline, on the episodes that both have."""

    episodes: int
    rates: tuple[float, float]  # its own, and the baseline's
    gain: Estimate  # its interval holds for all of the baseline's comparisons at once
    tasks_worse: int
    tasks_better: int
    across_tasks: Estimate | None  # for other tasks like these


class DelayGroup(NamedTuple):
    """Cells at one delay, which is the robot's and not a choice."""

    baseline: Setting
    leader: Setting
    recommendation: str


class RunComparison:
    """Every cell in a store that has episodes which count, each against its baseline."""

    def __init__(self, store: Store) -> None:
        cells, tasks, episodes = store.extent()
        self.coverage = coverage_of(store)
        order = store.fact("about")["tasks"]
        tasks_run = [task for task in order if task in tasks]
        self.run_results = RunResults(store, tasks_run, episodes, self.coverage.waiting)
        self._horizon = store.fact("protocol")["horizon"]
        cells.sort(key=Setting.sort_key)
        self.results = {
            cell: self.run_results.summary(cell)
            for cell in cells
            if self.run_results.outcomes(cell).stored.any()
        }
        counted = {task for result in self.results.values() for task in tasks_of(result)}
        self.tasks_not_run = [task for task in self.coverage.tasks if task not in counted]
        by_delay: dict[int | None, list[Setting]] = {}
        for cell in self.results:
            by_delay.setdefault(None if cell.is_measured else cell.delay, []).append(cell)
        self.differences: dict[Setting, Difference] = {}
        self.delay_groups = [self._contest(rivals) for rivals in by_delay.values()]

    @property
    def unfinished_note(self) -> str | None:
        coverage = self.coverage
        if coverage.is_complete:
            return None
        sentences = ["This run is unfinished."]
        if coverage.missing:
            sentences = [f"This run is unfinished: it lacks {coverage.missing:,} of its episodes."]
        if self.tasks_not_run:
            sentences.append(f"Tasks with no results yet: {_listed(self.tasks_not_run)}.")
        if begun := [one for one in coverage.tasks_unfinished if one not in self.tasks_not_run]:
            sentences.append(f"Tasks that have run in part: {_listed(begun)}.")
        if waiting := sum(map(len, coverage.waiting.values())):
            sentences.append(
                f"Successes finish first, so the figures leave out {waiting:,} of the stored "
                "episodes until those beside them have ended."
            )
        sentences.append("If it has stopped, the same command resumes it.")
        return " ".join(sentences)

    def _contest(self, cells: Sequence[Setting]) -> DelayGroup:
        about = self.run_results.about

        def distance(cell: Setting) -> tuple[int, float]:
            ratios = cell.s / about.s, cell.N / about.N
            return cell.unusual_knobs, sum(abs(math.log(ratio)) for ratio in ratios)

        baseline = min(cells, key=distance)
        others = [cell for cell in cells if cell != baseline]
        for cell in others:
            if found := self._difference(cell, baseline, len(others)):
                self.differences[cell] = found
        rivals = [cell for cell in others if cell in self.differences]
        leader = self._leader(baseline, rivals)
        role = "the default" if distance(baseline) == (0, 0) else "the cell nearest the default"
        if leader == baseline:
            text = self._keep(baseline, role, bool(rivals))
        else:
            text = self._change(leader, baseline, role, len(others))
        parts = [text, edge_note(leader, [baseline, *rivals], self._horizon)]
        ours, theirs = (tasks_of(self.results[cell]) for cell in (leader, baseline))
        if ours != theirs:
            parts.append(f"Both have run only {_listed([one for one in ours if one in theirs])}.")
        return DelayGroup(baseline, leader, " ".join(filter(None, parts)))

    def _leader(self, baseline: Setting, rivals: Sequence[Setting]) -> Setting:
        """Cells may have run on easier tasks, so a cell's rate is the baseline's plus its gain."""
        proven = [cell for cell in rivals if self.differences[cell].gain.low > 0]
        cells = proven or [baseline, *rivals]
        base = self.results[baseline]
        rates = np.full(len(cells), base.success)
        trials = np.full(len(cells), base.episodes)
        for row, cell in enumerate(cells):
            if found := self.differences.get(cell):
                rates[row] += found.gain.value
                trials[row] = found.episodes
        costs = np.array([self.results[cell].ms_per_step for cell in cells])
        return cells[best_cell(rates.clip(0, 1) * trials, trials, costs)]

    def _difference(self, cell: Setting, baseline: Setting, comparisons: int) -> Difference | None:
        ours, theirs = self.run_results.outcomes(cell), self.run_results.outcomes(baseline)
        if not (shared := ours.stored & theirs.stored).any():
            return None
        pairs = np.stack([ours.success[shared], theirs.success[shared]])
        gain = contrast(pairs, (1, -1), comparisons, self.run_results.starts[shared])
        gaps = ours.success.astype(float) - theirs.success
        has_any = shared.any(axis=1)
        by_task = gaps[has_any].mean(axis=1, where=shared[has_any])
        worse, better = int((by_task < 0).sum()), int((by_task > 0).sum())
        rates = tuple(pairs.mean(axis=1).tolist())
        return Difference(int(shared.sum()), rates, gain, worse, better, student_interval(by_task))

    def _keep(self, baseline: Setting, role: str, has_rivals: bool) -> str:
        result = self.results[baseline]
        low, high = result.success_ci
        rate = (
            f"solved {result.success:.1%} of {result.episodes:,} episodes "
            f"(95% interval {low * 100:.1f} to {high * 100:.1f})"
        )
        if not has_rivals:
            return f"{baseline} {rate}. No other cell has run the same episodes."
        if not self.coverage.is_complete:
            return f"So far {role}, {baseline}, leads: it {rate}."
        return f"Keep {role}, {baseline}: it {rate}, and no cell was shown to do better."

    def _change(self, leader: Setting, baseline: Setting, role: str, comparisons: int) -> str:
        found = self.differences[leader]
        gain, low, high = found.gain
        if low <= 0:
            opening = f"We cannot tell the best cell. {leader}"
        elif self.coverage.is_complete:
            opening = f"Use {leader}. It"
        else:
            opening = f"So far {leader} leads. It"
        allowing = f", allowing for {comparisons} comparisons" if comparisons > 1 else ""
        ours, theirs = self.results[leader], self.results[baseline]
        return (
            f"{opening} solved {found.rates[0]:.1%} of {found.episodes:,} episodes against "
            f"{found.rates[1]:.1%} for {role}, {baseline}: "
            f"{gain * 100:+.1f} pp (95% interval {low * 100:+.1f} to {high * 100:+.1f}{allowing}). "
            f"It takes {ours.ms_per_step:.3g} ms a step against {theirs.ms_per_step:.3g}."
        )


def tasks_of(result: CellResult) -> list[str]:
    return [task.task for task in result.tasks if task.episodes]


def _listed(tasks: Sequence[str]) -> str:
    named = ", ".join(tasks[:MAX_TASKS_NAMED])
    more = len(tasks) - MAX_TASKS_NAMED
    return f"{named} and {more} more" if more > 0 else named
