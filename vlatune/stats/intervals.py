"""95% intervals that hold their coverage with few episodes and extreme rates."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from vlatune.spec import Array


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def z_score(comparisons: int = 1) -> float:
    """The normal quantile for 95% confidence in all of `comparisons` at once (Bonferroni)."""
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


def design_effect(values: Array, starts: Array | None, comparisons: int = 1) -> float:
    """How many episodes count as one, where those with one number in `starts` are alike.

    It is the design effect, raised because few starts say little about how starts differ. At the
    most, all of a start's episodes count as one. Starts are numbered from 0.
    """
    if starts is None or (sizes := np.bincount(starts)).max() == 1:
        return 1.0
    most = float(sizes @ sizes / len(values))
    gaps = values - values.mean()
    if not gaps.any():  # nothing shows that repeats differ, so assume that they never do
        return most
    if len(sizes) == 1:  # there is no other start to speak of
        return 1.0
    count = int(np.count_nonzero(sizes))
    if count == 1:
        return most
    by_start = np.bincount(starts, gaps)
    seen = float(by_start @ by_start / (gaps @ gaps)) * count / (count - 1)
    # A few starts can all be easy by luck, so imagine one more whose repeats all agree.
    imagined = (most - 1) / (count + 1)
    student = (_t(count - 1, comparisons) / z_score(comparisons)) ** 2
    return min(max(seen * student + imagined, 1.0), most)


def success_rate(successes: float, trials: float, inflated: float = 1.0) -> Estimate:
    """Wilson's score interval."""
    z, rate = z_score(), successes / trials
    successes, trials = successes / inflated, trials / inflated
    centre = (successes + z**2 / 2) / (trials + z**2)
    reach = z * math.sqrt(successes * (1 - rate) + z**2 / 4) / (trials + z**2)
    low = 0.0 if successes == 0 else centre - reach  # exact at the ends, despite rounding
    high = 1.0 if successes == trials else centre + reach
    return Estimate(rate, low, high)


def contrast(
    outcomes: Array, signs: tuple[int, ...], comparisons: int = 1, starts: Array | None = None
) -> Estimate:
    """A signed sum of cells' success rates, from `outcomes` [cells, episodes] of 0 and 1.

    The sum is taken episode by episode, so the interval respects the pairing. As Bonett and Price
    do for a paired difference, it adds imagined episodes of +1 and −1, one pair for every two
    cells: without them, a few episodes that agree would give an interval of no width.
    """
    sums = np.asarray(signs) @ outcomes.astype(np.float64)
    pairs = len(signs) // 2
    value = float(sums.mean())
    independent = len(sums) / design_effect(sums, starts, comparisons)
    padded = independent + 2 * pairs
    centre = value * independent / padded
    squares = independent * np.mean(sums**2) + 2 * pairs
    variance = (squares - padded * centre**2) / (padded - 1)
    reach = z_score(comparisons) * math.sqrt(variance / independent)
    # The imagined episodes pull the centre toward 0, so reach out from the plain estimate too.
    low = max(min(centre, value) - reach, -pairs)
    high = min(max(centre, value) + reach, pairs)
    return Estimate(value, float(low), float(high))


def student_interval(values: Array) -> Estimate | None:
    """Student's interval for the mean of a few independent values, such as one for each task."""
    if len(values) < 2:
        return None
    reach = _t(len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
    return Estimate(*(float(values.mean() + side) for side in (0, -reach, reach)))


class Bootstrap:
    """Intervals for means over observations, from resampling the episodes that they came from."""

    RESAMPLES = 1000
    FEWEST_EPISODES = 8  # with fewer, the observations themselves are resampled

    def __init__(self, episodes: Array) -> None:
        groups = np.unique(episodes, return_inverse=True)[1]
        self._groups = (
            groups if groups.max() + 1 >= self.FEWEST_EPISODES else np.arange(len(groups))
        )
        count = self._groups.max() + 1
        resamples = np.random.default_rng(0).multinomial(count, [1 / count] * count, self.RESAMPLES)
        self._weights = np.vstack([np.ones(count), resamples])

    def mean(self, values: Array, over: Array | None = None) -> tuple[Any, Any]:
        """The mean of `values` [M, ...], or its ratio to that of `over`, and its interval.

        NaN is left out. Either is None where nothing is left to give it.
        """
        known = ~np.isnan(values)
        sums = np.zeros((2, self._weights.shape[1], *values.shape[1:]))
        np.add.at(sums[0], self._groups, np.where(known, values, 0))
        np.add.at(sums[1], self._groups, known * (1 if over is None else over))
        top, bottom = self._weights @ sums[0], self._weights @ sums[1]
        if not bottom[0].all():
            return None, None
        (value, *resampled) = top / np.where(bottom > 0, bottom, np.nan)
        if (count := self._weights.shape[1]) < 2:
            return value.tolist(), None
        # Percentiles of few groups are too narrow, by about Student's factor.
        widening = _t(count - 1) / z_score() * math.sqrt(count / (count - 1))
        edges = value + widening * (np.nanpercentile(resampled, [2.5, 97.5], axis=0) - value)
        return value.tolist(), tuple(np.maximum(edges, 0).tolist())


def _t(freedom: int, comparisons: int = 1) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - 0.025 / comparisons))
