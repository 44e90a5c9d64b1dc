"""What fresh, paired episodes say of a chosen setting against the default."""

import math
from dataclasses import dataclass

import numpy as np

from vlatune.spec import Array
from vlatune.stats.intervals import contrast, design_effect, z_score

BETTER, CHEAPER, WORSE, UNSURE = "better", "no worse, and cheaper", "worse", "cannot tell"
POWER = 0.84  # standard errors past the line: a gain this large is found 4 times in 5


@dataclass(frozen=True)
class Confirmation:
    verdict: str
    episodes: int  # of each
    success: float
    default_success: float
    gain: float
    gain_ci: tuple[float, float]
    more_episodes: int | None  # of both together, where it cannot tell and more would help
    earlier_looks: int  # in this run; the interval allows for them
    earlier_cells: int = 0  # that a grid ran from the same starts; it allows for them too

    @property
    def supports_a_change(self) -> bool:
        return self.verdict in (BETTER, CHEAPER)


def confirm(
    chosen: Array,
    default: Array,
    starts: Array | None,
    is_cheaper: bool,
    margin: float,
    earlier: int = 0,
    earlier_cells: int = 0,
) -> Confirmation:
    """Each `earlier` look halves the chance of a false claim, so all looks stay within 5%.

    Where a grid has shown how `earlier_cells` other cells fare from these same starts, the chosen
    one may have been picked for its luck with them. So each of those counts as a comparison.
    """
    comparisons = 2**earlier * max(earlier_cells, 1)
    gain, low, high = contrast(np.stack([chosen, default]), (1, -1), comparisons, starts)
    more = None
    if low > 0:
        verdict = BETTER
    elif is_cheaper and low > -margin:
        verdict = CHEAPER
    elif high < 0:
        verdict = WORSE
    else:
        verdict = UNSURE
        # The gain's distance from the nearest line that would decide, taken to be a point at least.
        room = max(gain + margin * is_cheaper, -gain, margin, 0.01)
        # As in `contrast`, n episodes have a variance of that of one over n, plus 2 over n².
        gaps = chosen.astype(float) - default
        scale = (z_score(2 * comparisons) + POWER) ** 2 / room**2
        independent = max(np.roots([1, -scale * gaps.var(), -2 * scale]))
        if needed := _with_repeats(independent, gaps, starts):
            more = _two_figures(2 * max(needed - len(chosen), len(chosen) / 2))
    rates = float(chosen.mean()), float(default.mean())
    return Confirmation(
        verdict, len(chosen), *rates, gain, (low, high), more, earlier, earlier_cells
    )


def _with_repeats(independent: float, gaps: Array, starts: Array | None) -> float | None:
    """The episodes that are worth so many independent ones. None if the starts are too few."""
    if starts is None or (count := len(np.unique(starts))) == len(gaps):
        return independent
    likeness = min((design_effect(gaps, starts) - 1) / (len(gaps) / count - 1), 1.0)
    room = 1 - independent * likeness / count
    return independent * (1 - likeness) / room if room > 0 else None


def _two_figures(count: float) -> int:
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit
