"""Finding the best of several success rates with few trials, by top-two Thompson sampling.

Each round's trials go to the cells that could still win, so a beaten one soon gets no more.
"""

from collections.abc import Callable

import numpy as np

from vlatune.spec import Array

RACE_SHARE = 0.6  # of a tune's budget, and of the starts; the rest are kept for the confirmation
PERIOD = 5  # where starts never repeat, 3 in every 5 race
ROUNDS = 12
FIRST_SHARE = 0.15  # of the budget, spread evenly
DRAWS = 1000
PRIOR_WEIGHT = 25.0  # on the arcsine scale, where a trial weighs 4


def is_for_the_race(indices: Array, starts: int | None) -> Array:
    """Which of a task's episodes a tune races on. It confirms on the others."""
    period = starts if starts and starts > 1 else PERIOD
    return indices % period < min(round(period * RACE_SHARE), period - 1)


def race(
    play: Callable[[Array], Array], costs: Array, batches: int, batch: int, margin: float
) -> tuple[int, Array]:
    """The cheapest cell within `margin` of the best, and the trials that each was given.

    `play(trials)` gives each cell's successes in its first `trials`. They are dealt in whole
    batches. The result depends on those outcomes alone, so a race can be replayed from a store.
    """
    generator, cells = np.random.default_rng(0), len(costs)
    dealt = np.full(cells, max(int(batches * FIRST_SHARE / cells), 1))
    for rounds_left in range(ROUNDS - 1, -1, -1):
        successes = play(dealt * batch)
        centre, deviation = _beliefs(successes, dealt * batch)
        left = batches - dealt.sum()
        if not left:
            break
        rates = _rates(centre + deviation * generator.standard_normal((DRAWS, cells)))
        chance = np.bincount(_winners(rates, costs, margin), minlength=cells) + 0.01
        dealt += _deal(chance / chance.sum(), -(-left // rounds_left), generator)
    return best_cell(successes, dealt * batch, costs, margin), dealt * batch


def best_cell(successes: Array, trials: Array, costs: Array, margin: float = 0.0) -> int:
    """The one rule for the best of several cells: the cheapest within `margin` of the top rate."""
    return int(_winners(shrunk_rates(successes, trials)[None], costs, margin)[0])


def shrunk_rates(successes: Array, trials: Array) -> Array:
    """Success rates that a few lucky trials cannot top. Rounded, so that equal ones tie."""
    return _rates(_beliefs(successes, trials)[0]).round(9)


def _beliefs(successes: Array, trials: Array) -> tuple[Array, Array]:
    """On the arcsine scale. A few lucky trials are pulled toward the mean of all cells."""
    seen = np.arcsin(np.sqrt((successes + 0.375) / (trials + 0.75)))
    weight = 4 * trials + PRIOR_WEIGHT
    return (4 * trials * seen + PRIOR_WEIGHT * seen.mean()) / weight, weight**-0.5


def _rates(angles: Array) -> Array:
    return np.sin(np.clip(angles, 0, np.pi / 2)) ** 2


def _winners(rates: Array, costs: Array, margin: float) -> Array:
    """For each row of `rates`. Among equally cheap cells, the higher rate wins."""
    is_close = rates >= rates.max(axis=1, keepdims=True) - margin
    priced = np.where(is_close, costs, np.inf)
    return np.where(priced == priced.min(axis=1, keepdims=True), rates, -1).argmax(axis=1)


def _deal(chance: Array, batches: int, generator: np.random.Generator) -> Array:
    """Half to a cell drawn by its chance of winning, and half to a challenger drawn likewise."""
    odds = chance / np.maximum(1 - chance, 1e-12)
    shares = chance * (1 + odds.sum() - odds)
    edges = np.floor(np.cumsum(shares) / shares.sum() * batches + generator.uniform(0.01, 0.99))
    return np.diff(edges, prepend=0).astype(int)
