"""What a grid's outcomes support.

Each cell's outcomes are in the same order of episodes, and `starts` numbers each one's start.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vlatune.control.setting import Setting
from vlatune.flow.solvers import MAX_N
from vlatune.spec import Array
from vlatune.stats.intervals import contrast


@dataclass(frozen=True)
class Interaction:
    """(shallow − deep success at the longest s) − (shallow − deep at the shortest s)."""

    estimate: float
    ci: tuple[float, float]
    s: tuple[int, int]  # shortest, longest
    N: tuple[int, int]  # shallow, deep
    where: str  # the values of any other knobs that were swept


def corners(cells: Iterable[Setting]) -> list[Setting] | None:
    """Long s then short, each at shallow N then deep. Other knobs are as usual as can be."""
    families: dict[Setting, dict[tuple[int, int], Setting]] = {}
    for cell in sorted(cells, key=lambda cell: (cell.unusual_knobs, bool(cell.delay))):
        delay = 0 if cell.is_measured else cell.delay
        family = dataclasses.replace(cell, s=0, N=0, delay=delay)
        families.setdefault(family, {})[cell.s, cell.N] = cell
    grid = next(iter(families.values()))
    s, N = zip(*grid, strict=True)
    places = dict.fromkeys(itertools.product((max(s), min(s)), (min(N), max(N))))
    found = [grid[place] for place in places if place in grid]
    return found if len(found) == 4 else None


def interaction(
    successes: Mapping[Setting, Array], starts: Array | None = None, among: Sequence[Setting] = ()
) -> Interaction | None:
    """From the four corners. `among` is the whole grid, if `successes` has only those."""
    square = corners(successes)
    if square is None or not len(successes[square[0]]):
        return None
    outcomes = np.stack([successes[cell] for cell in square])
    value, low, high = contrast(outcomes, (1, -1, -1, 1), starts=starts)
    long_shallow, _, _, short_deep = square
    s, N = (short_deep.s, long_shallow.s), (long_shallow.N, short_deep.N)
    apart = ("s", "N", *["delay"] * short_deep.is_measured)
    return Interaction(
        value, (low, high), s, N, distinguishing_knobs(short_deep, among or list(successes), apart)
    )


def describe_interaction(found: Interaction, episodes: int) -> str:
    (short, long), (shallow, deep) = found.s, found.N
    if found.ci[0] <= 0 <= found.ci[1]:
        count = "1 episode" if episodes == 1 else f"{episodes:,} episodes"
        return (
            f"With {count} a cell we cannot tell whether the effect of N on success depends on s."
        )
    better, worse = (long, short) if found.estimate > 0 else (short, long)
    return (
        f"Against N={deep}, N={shallow} fares better at s={better} than at s={worse}, "
        "so tune s and N together."
    )


def edge_note(winner: Setting, cells: Sequence[Setting], horizon: int) -> str:
    """Says so if `winner` has the lowest or highest s or N that was swept, with room beyond."""
    edges = []
    further = []
    for knob, limit in {"s": horizon, "N": MAX_N}.items():
        value = getattr(winner, knob)
        tried = {getattr(cell, knob) for cell in cells}
        if len(tried) > 1 and 1 < value == min(tried):
            edges.append(f"no lower {knob}")
            further.append(f"--{knob} {value // 2},{value}")
        elif len(tried) > 1 and limit > value == max(tried):
            edges.append(f"no higher {knob}")
            further.append(f"--{knob} {value},{min(2 * value, limit)}")
    if not edges:
        return ""
    return (
        f"{winner} is on the edge of the grid, with {' and '.join(edges)} tried, so a better "
        f"setting may lie beyond it: try {' '.join(further)}."
    )


def distinguishing_knobs(cell: Setting, cells: Sequence[Setting], but: Sequence[str] = ()) -> str:
    """The knobs that set `cell` apart within the grid."""
    knobs, others = cell.knobs(), [other.knobs() for other in cells]
    varied = [knob for knob in knobs if any(other[knob] != knobs[knob] for other in others)]
    return " ".join(
        f"{knob}={knobs[knob] or str(knobs[knob]).lower()}" for knob in varied if knob not in but
    )
