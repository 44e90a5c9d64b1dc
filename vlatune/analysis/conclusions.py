"""What a grid's outcomes support.

Each cell's outcomes are in the same order of episodes, and `starts` numbers each one's start.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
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


def interaction(
    successes: Mapping[Setting, Array], starts: Array | None = None
) -> Interaction | None:
    """From the four corners, with the other knobs as near their usual values as were swept."""
    families: dict[Setting, dict[tuple[int, int], Setting]] = {}
    for cell in sorted(successes, key=lambda cell: (cell.unusual_knobs, bool(cell.delay))):
        delay = 0 if cell.is_measured else cell.delay
        family = dataclasses.replace(cell, s=0, N=0, delay=delay)
        families.setdefault(family, {})[cell.s, cell.N] = cell
    base, cells = next(iter(families.items()))
    (short, *_, long), (shallow, *_, deep) = (sorted(axis * 2) for axis in zip(*cells, strict=True))
    corners = [cells[s, N] for s in (long, short) for N in (shallow, deep) if (s, N) in cells]
    if len(set(corners)) < 4 or not len(successes[corners[0]]):
        return None
    value, low, high = contrast(
        np.stack([successes[cell] for cell in corners]), (1, -1, -1, 1), starts=starts
    )
    return Interaction(
        value, (low, high), (short, long), (shallow, deep), label(base, list(families))
    )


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


def label(cell: Setting, cells: Sequence[Setting]) -> str:
    """The knobs that set `cell` apart within the grid."""
    knobs, others = cell.knobs(), [other.knobs() for other in cells]
    varied = [knob for knob in knobs if any(other[knob] != knobs[knob] for other in others)]
    return " ".join(f"{knob}={knobs[knob] or str(knobs[knob]).lower()}" for knob in varied)
