"""What a grid's outcomes support.

Each cell's outcomes are in the same order of episodes, and `starts` numbers each one's start.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vlatune.analysis.intervals import contrast
from vlatune.control.setting import Setting
from vlatune.spec import Array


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
    return Interaction(value, (low, high), s, N, label(short_deep, among or list(successes), apart))


def verdict(successes: Mapping[Setting, Array], starts: Array | None = None) -> str:
    """One sentence: on the interaction if the grid has one, or else on the leading cell."""
    episodes = len(next(iter(successes.values())))
    unsure = f"With {episodes:,} episode{'s' * (episodes > 1)} a cell we cannot tell"
    if found := interaction(successes, starts):
        (short, long), (shallow, deep) = found.s, found.N
        if found.ci[0] <= 0 <= found.ci[1]:
            return f"{unsure} whether the effect of N on success depends on s."
        better, worse = (long, short) if found.estimate > 0 else (short, long)
        return (
            f"Against N={deep}, N={shallow} fares better at s={better} than at s={worse}, "
            "so tune s and N together."
        )
    if len(successes) == 1:
        return "One cell cannot tell how the knobs matter; give --s or --N a second value."
    leader = max(successes, key=lambda cell: successes[cell].sum())
    pairs = math.comb(len(successes), 2)  # the leader was picked from the data, so all pairs count
    rivals = [
        cell
        for cell, outcomes in successes.items()
        if cell != leader
        and contrast(np.stack([successes[leader], outcomes]), (1, -1), pairs, starts).low <= 0
    ]
    name = label(leader, list(successes))
    if not rivals:
        return f"{name} succeeds more often than every other cell."
    others = label(rivals[0], list(successes)) if len(rivals) == 1 else f"{len(rivals)} other cells"
    return f"{unsure} the leader, {name}, from {others}."


def label(cell: Setting, cells: Sequence[Setting], but: Sequence[str] = ()) -> str:
    """The knobs that set `cell` apart within the grid."""
    knobs, others = cell.knobs(), [other.knobs() for other in cells]
    varied = [knob for knob in knobs if any(other[knob] != knobs[knob] for other in others)]
    return " ".join(
        f"{knob}={knobs[knob] or str(knobs[knob]).lower()}" for knob in varied if knob not in but
    )
