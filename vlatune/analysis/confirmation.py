"""What fresh, paired episodes say of a chosen setting against the default."""

import math
from dataclasses import dataclass

import numpy as np

from vlatune.analysis.intervals import contrast, inflation, z_score
from vlatune.spec import Array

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
    more_episodes: int | None  # of both together, where it cannot tell
    earlier_looks: int  # in this run; the interval allows for them


def confirm(
    chosen: Array,
    default: Array,
    starts: Array | None,
    is_cheaper: bool,
    margin: float,
    earlier: int = 0,
) -> Confirmation:
    """Each `earlier` look halves the chance of a false claim, so all looks stay within 5%."""
    gain, low, high = contrast(np.stack([chosen, default]), (1, -1), 2**earlier, starts)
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
        scale = (z_score(2 ** (earlier + 1)) + POWER) ** 2 * inflation(gaps, starts) / room**2
        needed = max(np.roots([1, -scale * gaps.var(), -2 * scale]))
        more = _two_figures(2 * max(needed - len(chosen), len(chosen) / 2))
    rates = float(chosen.mean()), float(default.mean())
    return Confirmation(verdict, len(chosen), *rates, gain, (low, high), more, earlier)


def _two_figures(count: float) -> int:
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit
