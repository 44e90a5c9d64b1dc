"""What a grid's outcomes support.

Each cell's outcomes are in the same order of episodes, and `starts` numbers each one's start.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from vlatune.analysis.intervals import contrast
from vlatune.control.scheduler import Setting
from vlatune.spec import Array


@dataclass(frozen=True)
class Interaction:
    """(shallow − deep success at the longest s) − (shallow − deep at the shortest s)."""

    estimate: float
    ci: tuple[float, float]
    s: tuple[int, int]  # shortest, longest
    N: tuple[int, int]  # shallow, deep
    solver: str
    noise: str


def interaction(
    successes: Mapping[Setting, Array], starts: Array | None = None
) -> Interaction | None:
    """From the four corners, with Euler and fresh noise if swept, or else the first listed."""
    base = min(successes, key=lambda cell: (cell.solver != "euler", cell.noise != "fresh"))
    short, long = min(cell.s for cell in successes), max(cell.s for cell in successes)
    shallow, deep = min(cell.N for cell in successes), max(cell.N for cell in successes)
    if short == long or shallow == deep:
        return None
    corners = [dataclasses.replace(base, s=s, N=N) for s in (long, short) for N in (shallow, deep)]
    value, low, high = contrast(
        np.stack([successes[cell] for cell in corners]), (1, -1, -1, 1), starts=starts
    )
    return Interaction(value, (low, high), (short, long), (shallow, deep), base.solver, base.noise)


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
    name = _label(leader, list(successes))
    if not rivals:
        return f"{name} succeeds more often than every other cell."
    others = (
        _label(rivals[0], list(successes)) if len(rivals) == 1 else f"{len(rivals)} other cells"
    )
    return f"{unsure} the leader, {name}, from {others}."


def _label(cell: Setting, cells: list[Setting]) -> str:
    """The knobs that set `cell` apart within the grid."""
    return " ".join(
        f"{knob}={value}"
        for knob, value in dataclasses.asdict(cell).items()
        if any(getattr(other, knob) != value for other in cells)
    )
