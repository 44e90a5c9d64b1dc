"""Several runs side by side, each by its recommended cell."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlatune.analysis.intervals import contrast
from vlatune.report.columns import cell_rows
from vlatune.report.findings import RunFindings, protocol_differences


class Standings(NamedTuple):
    rows: list[dict[str, str]]
    leader: int
    verdict: str


def standings(runs: Sequence[RunFindings], names: Sequence[str]) -> Standings:
    results = [run.recommended.result for run in runs]
    rows = [{"run": name} | row for name, row in zip(names, cell_rows(results), strict=True)]
    leader = max(range(len(runs)), key=lambda number: results[number].success_ci[0])
    best = runs[leader]
    opening = (
        f"{names[leader]} leads, with {results[leader].success:.1%} at {best.recommended.cell}."
    )
    if protocol_differences(runs):
        return Standings(rows, leader, f"{opening} The protocols differ, so that proves nothing.")
    # Both cells of a pair were picked from the data, so every pair of cells from two runs counts.
    sizes = np.array([len(run.entries) for run in runs])
    pairs = int(sizes.sum() ** 2 - sizes @ sizes) // 2
    others = [number for number in range(len(runs)) if number != leader]
    rivals = [names[number] for number in others if not _beats(best, runs[number], pairs)]
    allowing = "Allowing for all the cells compared,"
    if rivals:
        return Standings(
            rows, leader, f"{opening} {allowing} we cannot tell it from {', '.join(rivals)}."
        )
    return Standings(rows, leader, f"{opening} {allowing} it beats every other run.")


def _beats(run: RunFindings, other: RunFindings, comparisons: int) -> bool:
    """On the episodes that both have, which one protocol makes the same."""
    ours, theirs = (one.ledger.outcomes(one.recommended.cell) for one in (run, other))
    both = np.s_[:, : min(run.ledger.episodes, other.ledger.episodes)]
    if not (shared := ours.stored[both] & theirs.stored[both]).any():
        return False
    pairs = np.stack([ours.success[both][shared], theirs.success[both][shared]])
    return contrast(pairs, (1, -1), comparisons, run.ledger.starts[both][shared]).low > 0
