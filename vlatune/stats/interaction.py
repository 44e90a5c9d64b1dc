"""Conclusions about a grid as a whole: whether s and N interact, and whether it was wide enough.

s is the number of actions executed from each chunk, and N is the number of solver steps. A cell is
one setting in the grid. A measured delay is a lag in control steps that was set from the cell's own
latency.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vlatune.arrays import Array
from vlatune.control.setting import Setting
from vlatune.flow.solvers import MAX_N
from vlatune.stats.intervals import contrast


@dataclass(frozen=True)
class Interaction:
    """The interaction contrast of a 2×2 factorial design in s and N: a difference in differences.

    Attributes:
        estimate: The success rate at the lowest N minus that at the highest N, taken at the
            longest s, minus the same difference at the shortest s.
        ci: The 95% confidence interval of `estimate`.
        s: The shortest and the longest s.
        N: The lowest and the highest N.
        where: The values of the other swept knobs in these four cells, such as "solver=euler".
    """

    estimate: float
    ci: tuple[float, float]
    s: tuple[int, int]
    N: tuple[int, int]
    where: str


def corner_cells_of(cells: Iterable[Setting]) -> list[Setting] | None:
    """Return the four cells at the extremes of s and N, or None if the grid lacks any of them.

    The order is (long s, low N), (long s, high N), (short s, low N), (short s, high N). If other
    knobs were swept too, the cells are those whose other knobs are closest to their defaults.
    """
    by_closeness = sorted(cells, key=lambda cell: (cell.changed_knob_count, bool(cell.delay)))
    other_knobs = _without_s_and_N(by_closeness[0])
    plane = {
        (cell.s, cell.N): cell for cell in by_closeness if _without_s_and_N(cell) == other_knobs
    }
    all_s, all_N = zip(*plane, strict=True)
    positions = list(itertools.product((max(all_s), min(all_s)), (min(all_N), max(all_N))))
    if len(plane.keys() & positions) < 4:
        return None
    return [plane[position] for position in positions]


def interaction(
    successes: Mapping[Setting, Array], starts: Array | None = None, among: Sequence[Setting] = ()
) -> Interaction | None:
    """Estimate the interaction of s and N from the grid's corners, or return None without them.

    Args:
        successes: Each cell's outcomes, [episodes], with the episodes in the same order.
        starts: The id of each episode's initial state, or None if no state repeats.
        among: The whole grid, if `successes` holds only its corners.
    """
    corner_cells = corner_cells_of(successes)
    if corner_cells is None:
        return None
    long_s_low_N, _, _, short_s_high_N = corner_cells
    if not len(successes[long_s_low_N]):
        return None
    outcomes = np.stack([successes[cell] for cell in corner_cells])
    value, low, high = contrast(outcomes, (1, -1, -1, 1), starts=starts)
    return Interaction(
        estimate=value,
        ci=(low, high),
        s=(short_s_high_N.s, long_s_low_N.s),
        N=(long_s_low_N.N, short_s_high_N.N),
        where=knobs_besides_s_and_N(short_s_high_N, among or list(successes)),
    )


def describe_interaction(effect: Interaction, episodes: int) -> str:
    """Return a sentence that says what `effect`, measured on `episodes` per cell, means."""
    low, high = effect.ci
    if low <= 0 <= high:
        count = "1 episode" if episodes == 1 else f"{episodes:,} episodes"
        return (
            f"With {count} per cell we cannot tell whether the effect of N on success depends on s."
        )
    low_N, high_N = effect.N
    worse_s, better_s = effect.s if effect.estimate > 0 else reversed(effect.s)
    return (
        f"Against N={high_N}, N={low_N} fares better at s={better_s} than at s={worse_s}, "
        "so tune s and N together."
    )


def grid_edge_advice(winner: Setting, cells: Sequence[Setting], horizon: int) -> str:
    """Return advice to widen the grid if `winner` is on its edge in s or N, and otherwise "".

    An edge counts only if the knob was swept and could go further: s up to the chunk length
    `horizon`, N up to MAX_N, and either down to 1.
    """
    edges = []
    suggested_options = []
    for knob, limit in {"s": horizon, "N": MAX_N}.items():
        value = getattr(winner, knob)
        tried = {getattr(cell, knob) for cell in cells}
        if len(tried) < 2:
            continue
        if value == min(tried) and value > 1:
            edges.append(f"no lower {knob}")
            suggested_options.append(f"--{knob} {value // 2},{value}")
        elif value == max(tried) and value < limit:
            edges.append(f"no higher {knob}")
            suggested_options.append(f"--{knob} {value},{min(2 * value, limit)}")
    if not edges:
        return ""
    return (
        f"{winner} is on the edge of the grid, with {' and '.join(edges)} tried, so a better "
        f"setting may lie beyond it: try {' '.join(suggested_options)}."
    )


def distinguishing_knobs(cell: Setting, cells: Sequence[Setting], but: Sequence[str] = ()) -> str:
    """Label `cell` by the knobs that vary among `cells`, as in "s=4 N=2", leaving out `but`."""
    all_knobs = [other.knobs() for other in cells]
    labels = []
    for knob, value in cell.knobs().items():
        if knob not in but and any(other[knob] != value for other in all_knobs):
            labels.append(f"{knob}={'none' if value is None else value}")
    return " ".join(labels)


def knobs_besides_s_and_N(cell: Setting, cells: Sequence[Setting]) -> str:
    """Label `cell` as `distinguishing_knobs` does, but without s and N.

    A measured delay is left out too, because it follows from N.
    """
    left_out = ("s", "N", "delay") if cell.is_measured else ("s", "N")
    return distinguishing_knobs(cell, cells, but=left_out)


def _without_s_and_N(cell: Setting) -> Setting:
    """Return a key that is equal for cells that differ only in s, N and a measured delay."""
    delay = 0 if cell.is_measured else cell.delay
    return dataclasses.replace(cell, s=0, N=0, delay=delay)
