"""Several runs side by side: by their recommended cells, and by each cell that they share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatune.report.columns import cell_rows
from vlatune.report.findings import CellRow, RunReport, protocol_differences
from vlatune.stats.intervals import Estimate, contrast
from vlatune.stats.race import best_cell


class CrossRunComparison(NamedTuple):
    rows: list[dict[str, str]]
    leader: int | None
    verdict: str


def standings(runs: Sequence[RunReport], names: Sequence[str]) -> CrossRunComparison:
    if empty := [name for name, run in zip(names, runs, strict=True) if not run.entries]:
        return CrossRunComparison(
            [], None, f"There is nothing to compare yet in {', '.join(empty)}."
        )
    results = [run.recommended.result for run in runs]
    rows = [{"run": name} | row for name, row in zip(names, cell_rows(results), strict=True)]
    leader = best_cell(*np.transpose([(r.successes, r.episodes, r.ms_per_step) for r in results]))
    best = runs[leader].recommended
    opening = f"{names[leader]} leads, with {best.result.success:.1%} at {best.cell}."
    if protocol_differences(runs):
        return CrossRunComparison(
            rows, leader, f"{opening} The protocols differ, so that proves nothing."
        )
    if unfinished := [name for name, run in zip(names, runs, strict=True) if not run.is_complete]:
        return CrossRunComparison(
            rows, leader, f"{opening} That may change. Unfinished: {', '.join(unfinished)}."
        )
    # Both cells of a pair were picked from the data, so every pair of cells from two runs counts.
    sizes = np.array([len(run.entries) for run in runs])
    pairs = int(sizes.sum() ** 2 - sizes @ sizes) // 2
    rivals = []
    for number, run in enumerate(runs):
        if number == leader:
            continue
        found = _difference(best, run.recommended, pairs)
        if found is None or found[0].low <= 0:
            rivals.append(names[number])
    allowing = "Allowing for all the cells compared,"
    if rivals:
        return CrossRunComparison(
            rows, leader, f"{opening} {allowing} we cannot tell it from {', '.join(rivals)}."
        )
    return CrossRunComparison(rows, leader, f"{opening} {allowing} it beats every other run.")


def paired(runs: Sequence[RunReport]) -> list[dict[str, Any]]:
    """Each later run's success less the first run's, in every cell that both have."""
    first, *others = runs
    baselines = {entry.cell: entry for entry in first.entries}
    rows = []
    for run in others:
        for entry in run.entries:
            if entry.cell in baselines and (found := _difference(entry, baselines[entry.cell])):
                (difference, low, high), episodes = found
                rows.append(
                    run.run_results.knobs(entry.cell)
                    | {"run": str(run.folder), "baseline": str(first.folder)}
                    | {"episodes": episodes, "difference": difference, "ci": [low, high]}
                )
    return rows


def _difference(
    entry: CellRow, other: CellRow, comparisons: int = 1
) -> tuple[Estimate, int] | None:
    """On the episodes that both have, with their number. Tasks are matched by name."""
    tasks = [task for task in entry.run_results.tasks if task in other.run_results.tasks]
    width = min(entry.run_results.episodes, other.run_results.episodes)
    our_part, their_part = (
        np.s_[[one.run_results.tasks.index(task) for task in tasks], :width]
        for one in (entry, other)
    )
    ours, theirs = (one.run_results.outcomes(one.cell) for one in (entry, other))
    if not (shared := ours.stored[our_part] & theirs.stored[their_part]).any():
        return None
    pairs = np.stack([ours.success[our_part][shared], theirs.success[their_part][shared]])
    starts = entry.run_results.starts[our_part][shared]
    return contrast(pairs, (1, -1), comparisons, starts), int(shared.sum())
