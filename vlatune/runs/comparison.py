"""Compares a run's cells with a baseline, and says which cell to use and why.

A cell is one setting (a value for each knob). s is the number of actions executed from each chunk,
and N is the number of solver steps. A delay is the number of control steps from an observation
until its chunk arrives.

The baseline is the cell nearest the model's default setting. The terminal and the HTML report both
print the sentences made here.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlatune.control.setting import Setting
from vlatune.runs.coverage import coverage_of
from vlatune.runs.metadata import RunMetadata
from vlatune.runs.results import CellResult, RunResults
from vlatune.runs.store import Store
from vlatune.stats.interaction import grid_edge_advice
from vlatune.stats.intervals import Estimate, contrast, format_interval, student_interval
from vlatune.stats.race import best_cell

MAX_TASKS_NAMED = 10  # A sentence lists this many tasks, and counts the rest.


class Difference(NamedTuple):
    """A cell's success rate against a baseline's, on the episodes that both have."""

    episodes: int
    success: float
    baseline_success: float
    gain: Estimate  # `success` minus `baseline_success`.
    tasks_worse: int  # The number of tasks on which the cell did worse than the baseline.
    tasks_better: int
    # The mean gain per task with Student's t interval, which says what to expect on other tasks
    # like these. None for a single task.
    across_tasks: Estimate | None


def paired_difference(
    run: RunResults,
    cell: Setting,
    baseline_run: RunResults,
    baseline: Setting,
    comparisons: int = 1,
) -> Difference | None:
    """Compare two cells episode by episode, or return None if they share no episode.

    The cells may be in the same run or in two, as tasks are matched by name. The gain's interval
    has a Bonferroni correction for `comparisons`.
    """
    tasks = [task for task in run.tasks if task in baseline_run.tasks]
    episodes = min(run.episodes, baseline_run.episodes)
    region = np.s_[[run.tasks.index(task) for task in tasks], :episodes]
    baseline_region = np.s_[[baseline_run.tasks.index(task) for task in tasks], :episodes]
    outcomes = run.outcomes(cell)
    baseline_outcomes = baseline_run.outcomes(baseline)
    is_shared = outcomes.stored[region] & baseline_outcomes.stored[baseline_region]
    if not is_shared.any():
        return None
    success = outcomes.success[region]
    baseline_success = baseline_outcomes.success[baseline_region]
    pairs = np.stack([success[is_shared], baseline_success[is_shared]])
    gain_by_episode = success.astype(float) - baseline_success
    is_task_shared = is_shared.any(axis=1)
    gain_by_task = gain_by_episode[is_task_shared].mean(axis=1, where=is_shared[is_task_shared])
    return Difference(
        episodes=int(is_shared.sum()),
        success=float(success[is_shared].mean()),
        baseline_success=float(baseline_success[is_shared].mean()),
        gain=contrast(pairs, (1, -1), comparisons, run.starts[region][is_shared]),
        tasks_worse=int((gain_by_task < 0).sum()),
        tasks_better=int((gain_by_task > 0).sum()),
        across_tasks=student_interval(gain_by_task),
    )


class DelayGroup(NamedTuple):
    """The conclusion for the cells that share one inference delay.

    A delay is a property of the robot and not a choice, so cells compete only within a group. All
    cells whose delay was measured from their own latency form one group.
    """

    baseline: Setting
    leader: Setting  # The best cell, which may be the baseline.
    recommendation: str


class RunComparison:
    """Compares every cell in a store with the baseline of its delay group.

    Attributes:
        results: The figures of each cell that has episodes which count, in the order of its knobs.
        differences: Each cell's difference from its baseline, if the two share any episodes.
        tasks_not_run: The tasks that were requested, and have no episodes that count yet.
    """

    def __init__(self, store: Store) -> None:
        cells, stored_tasks, episodes = store.extent()
        tasks = [task for task in RunMetadata(store).about().tasks if task in stored_tasks]
        self.coverage = coverage_of(store)
        self.run_results = RunResults(store, tasks, episodes, self.coverage.waiting)
        self._horizon = store.fact("protocol")["horizon"]
        self.results = {
            cell: self.run_results.summary(cell)
            for cell in sorted(cells, key=Setting.sort_key)
            if self.run_results.outcomes(cell).stored.any()
        }
        counted_tasks = {task for result in self.results.values() for task in tasks_of(result)}
        self.tasks_not_run = [task for task in self.coverage.tasks if task not in counted_tasks]
        cells_by_delay: dict[int | str, list[Setting]] = {}
        for cell in self.results:
            cells_by_delay.setdefault(requested_delay(cell), []).append(cell)
        self.differences: dict[Setting, Difference] = {}
        self.delay_groups = [self._compare_group(group) for group in cells_by_delay.values()]

    @property
    def unfinished_note(self) -> str | None:
        """A warning that says what an unfinished run lacks, or None if the run is complete."""
        coverage = self.coverage
        if coverage.is_complete:
            return None
        if coverage.missing:
            sentences = [f"This run is unfinished: it lacks {coverage.missing:,} of its episodes."]
        else:
            sentences = ["This run is unfinished."]
        if self.tasks_not_run:
            sentences.append(f"Tasks with no results yet: {_list_tasks(self.tasks_not_run)}.")
        partly_run = [task for task in coverage.tasks_unfinished if task not in self.tasks_not_run]
        if partly_run:
            sentences.append(f"Tasks that have run in part: {_list_tasks(partly_run)}.")
        waiting = sum(len(indices) for indices in coverage.waiting.values())
        if waiting:
            sentences.append(
                f"Successes finish first, so the figures leave out {waiting:,} of the stored "
                "episodes until those beside them have ended."
            )
        sentences.append("If it has stopped, the same command resumes it.")
        return " ".join(sentences)

    def _compare_group(self, cells: Sequence[Setting]) -> DelayGroup:
        """Pick a delay group's baseline and leader, and add its cells to `self.differences`."""
        run = self.run_results
        baseline = min(cells, key=self._distance_from_default)
        other_cells = [cell for cell in cells if cell != baseline]
        comparisons = len(other_cells)
        challengers = []
        for cell in other_cells:
            difference = paired_difference(run, cell, run, baseline, comparisons)
            if difference:
                self.differences[cell] = difference
                challengers.append(cell)
        leader = self._pick_leader(baseline, challengers)
        if leader == baseline:
            sentences = [self._advice_to_keep(baseline, has_challengers=bool(challengers))]
        else:
            sentences = [self._advice_to_change(leader, baseline, comparisons)]
        advice_to_widen = grid_edge_advice(leader, [baseline, *challengers], self._horizon)
        if advice_to_widen:
            sentences.append(advice_to_widen)
        leader_tasks = tasks_of(self.results[leader])
        baseline_tasks = tasks_of(self.results[baseline])
        if leader_tasks != baseline_tasks:
            shared_tasks = [task for task in leader_tasks if task in baseline_tasks]
            sentences.append(f"Both have run only {_list_tasks(shared_tasks)}.")
        return DelayGroup(baseline, leader, " ".join(sentences))

    def _distance_from_default(self, cell: Setting) -> tuple[int, float]:
        """Return a sort key: how many other knobs changed, then the log distance in s and N."""
        default = self.run_results.about
        log_distance = abs(math.log(cell.s / default.s)) + abs(math.log(cell.N / default.N))
        return cell.changed_knob_count, log_distance

    def _pick_leader(self, baseline: Setting, challengers: Sequence[Setting]) -> Setting:
        """Return the best of the cells that significantly beat the baseline, or else of all cells.

        A cell may have run on easier tasks than the others, so its rate is taken to be the
        baseline's plus its paired gain.
        """
        significant = [cell for cell in challengers if self.differences[cell].gain.low > 0]
        cells = significant or [baseline, *challengers]
        rates = np.full(len(cells), self.results[baseline].success)
        trials = np.full(len(cells), self.results[baseline].episodes)
        for index, cell in enumerate(cells):
            if cell != baseline:
                rates[index] += self.differences[cell].gain.value
                trials[index] = self.differences[cell].episodes
        costs = np.array([self.results[cell].ms_per_step for cell in cells])
        return cells[best_cell(rates.clip(0, 1) * trials, trials, costs)]

    def _describe_baseline(self, baseline: Setting) -> str:
        is_default = self._distance_from_default(baseline) == (0, 0)
        role = "the default" if is_default else "the cell nearest the default"
        return f"{role}, {baseline}"

    def _advice_to_keep(self, baseline: Setting, has_challengers: bool) -> str:
        """Return the recommendation for a group in which the baseline leads."""
        result = self.results[baseline]
        solved = (
            f"solved {result.success:.1%} of {result.episodes:,} episodes "
            f"(95% interval {format_interval(result.success_ci)})"
        )
        if not has_challengers:
            return f"{baseline} {solved}. No other cell has run the same episodes."
        description = self._describe_baseline(baseline)
        if not self.coverage.is_complete:
            return f"So far {description}, leads: it {solved}."
        return f"Keep {description}: it {solved}, and no cell was shown to do better."

    def _advice_to_change(self, leader: Setting, baseline: Setting, comparisons: int) -> str:
        """Return the recommendation for a group in which another cell leads the baseline."""
        difference = self.differences[leader]
        gain = difference.gain
        if gain.low <= 0:
            opening = f"We cannot tell the best cell. {leader}"
        elif self.coverage.is_complete:
            opening = f"Use {leader}. It"
        else:
            opening = f"So far {leader} leads. It"
        correction = f", allowing for {comparisons} comparisons" if comparisons > 1 else ""
        return (
            f"{opening} solved {difference.success:.1%} of {difference.episodes:,} episodes "
            f"against {difference.baseline_success:.1%} for {self._describe_baseline(baseline)}: "
            f"{gain.value * 100:+.1f} pp "
            f"(95% interval {format_interval(gain.ci, '+.1f')}{correction}). "
            f"It takes {self.results[leader].ms_per_step:.3g} ms per step "
            f"against {self.results[baseline].ms_per_step:.3g}."
        )


def requested_delay(cell: Setting) -> int | str:
    """Return the cell's delay as the user gave it: a number of control steps, or "measured"."""
    return "measured" if cell.is_measured else cell.delay


def tasks_of(result: CellResult) -> list[str]:
    """Return the names of the tasks on which the cell has episodes."""
    return [task.task for task in result.tasks if task.episodes]


def _list_tasks(tasks: Sequence[str]) -> str:
    names = ", ".join(tasks[:MAX_TASKS_NAMED])
    unnamed = len(tasks) - MAX_TASKS_NAMED
    return f"{names} and {unnamed} more" if unnamed > 0 else names
