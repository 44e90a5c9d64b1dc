"""The last stage of `tune`: test the chosen setting against the default on fresh, paired episodes.

The test is for superiority or, if the chosen setting is cheaper, for non-inferiority.

A cell is one setting (a value for each knob) in a grid. A start is an initial state, and several
episodes may share one. A look is one use of this test in a run.
"""

import math
from dataclasses import dataclass

import numpy as np

from vlatune.arrays import Array
from vlatune.stats.intervals import contrast, design_effect, z_score

BETTER = "better"
CHEAPER = "no worse, and cheaper"
WORSE = "worse"
UNSURE = "cannot tell"

POWER_Z_SCORE = 0.84  # The normal quantile for 80% power, used to estimate a sample size.
MIN_DETECTABLE_GAIN = 0.01  # A sample size is never estimated for less than one percentage point.


@dataclass(frozen=True)
class Confirmation:
    """The result of testing the chosen setting against the default. Rates are fractions.

    Attributes:
        verdict: "better", "no worse, and cheaper", "worse" or "cannot tell".
        episodes: The number of episodes that each of the two settings ran.
        success: The chosen setting's success rate.
        default_success: The default setting's success rate.
        gain: `success` minus `default_success`.
        gain_ci: The 95% confidence interval of `gain`.
        more_episodes: After "cannot tell", about how many more episodes, of both settings together,
            would decide. None after any other verdict, or if more episodes would not help.
        earlier_looks: The number of earlier confirmations in this run. `gain_ci` allows for them.
        earlier_cells: The number of cells that a grid has run from the same initial states.
            `gain_ci` allows for them too.
    """

    verdict: str
    episodes: int
    success: float
    default_success: float
    gain: float
    gain_ci: tuple[float, float]
    more_episodes: int | None
    earlier_looks: int
    earlier_cells: int = 0

    @property
    def supports_a_change(self) -> bool:
        """Whether the evidence favors the chosen setting over the default."""
        return self.verdict in (BETTER, CHEAPER)


def confirm(
    chosen: Array,
    default: Array,
    starts: Array | None,
    is_cheaper: bool,
    margin: float,
    earlier_looks: int = 0,
    earlier_cells: int = 0,
) -> Confirmation:
    """Compare two settings on the same episodes, and return the verdict.

    Args:
        chosen: Whether the chosen setting succeeded in each episode, [episodes].
        default: The same for the default setting.
        starts: The number of each episode's initial state, or None if no state repeats.
        is_cheaper: Whether the chosen setting costs less compute than the default.
        margin: The non-inferiority margin: how much success rate a cheaper setting may lose.
        earlier_looks: How many times this test has already been made in this run. Each time halves
            the chance of a false claim that this one may take (alpha spending), so that together
            they stay within 5%.
        earlier_cells: The number of cells that a grid has run from these same initial states. The
            chosen cell may have been picked for its luck with them, so each counts as one
            comparison in a Bonferroni correction.
    """
    comparisons = 2**earlier_looks * max(earlier_cells, 1)
    gain, low, high = contrast(np.stack([chosen, default]), (1, -1), comparisons, starts)
    more_episodes = None
    if low > 0:
        verdict = BETTER
    elif is_cheaper and low > -margin:
        verdict = CHEAPER
    elif high < 0:
        verdict = WORSE
    else:
        verdict = UNSURE
        # A verdict needs an interval wholly above -allowed_loss, or else wholly below 0. Plan for
        # the one that the measured gain clears by more, since that takes fewer episodes. An effect
        # smaller than the margin is not worth detecting.
        allowed_loss = margin if is_cheaper else 0.0
        effect_size = max(gain + allowed_loss, -gain, margin, MIN_DETECTABLE_GAIN)
        differences = chosen.astype(float) - default
        more_episodes = _episodes_to_decide(differences, effect_size, comparisons, starts)
    return Confirmation(
        verdict=verdict,
        episodes=len(chosen),
        success=float(chosen.mean()),
        default_success=float(default.mean()),
        gain=gain,
        gain_ci=(low, high),
        more_episodes=more_episodes,
        earlier_looks=earlier_looks,
        earlier_cells=earlier_cells,
    )


def _episodes_to_decide(
    differences: Array, effect_size: float, comparisons: int, starts: Array | None
) -> int | None:
    """Estimate by power analysis how many more episodes, of both settings, would detect the effect.

    `differences` is the chosen setting's outcome minus the default's, [episodes]. `effect_size` is
    a difference in success rate, and `comparisons` is this look's Bonferroni divisor. Return None
    if the environment has too few initial states for any number of episodes to be enough.
    """
    # The next confirmation is one more look, which doubles the number of comparisons.
    required_precision = (z_score(2 * comparisons) + POWER_Z_SCORE) ** 2 / effect_size**2
    # The mean of n episodes has variance var / n + 2 / n². The second term is there because
    # `contrast` adds two pseudo-episodes, +1 and −1, whose squares raise var by 2 / n. Setting the
    # sum equal to 1 / required_precision gives a quadratic in n.
    coefficients = [1, -required_precision * differences.var(), -2 * required_precision]
    effective_size = max(np.roots(coefficients))
    needed = _episodes_for_effective_size(effective_size, differences, starts)
    if not needed:
        return None
    # The episodes so far did not decide, whatever the estimate says, and only a few more would
    # barely narrow the interval. So ask for at least half as many again.
    more_per_setting = max(needed - len(differences), len(differences) / 2)
    return _round_up_to_two_digits(2 * more_per_setting)


def _episodes_for_effective_size(
    effective_size: float, differences: Array, starts: Array | None
) -> float | None:
    """Return how many episodes from these starts are worth `effective_size` independent ones.

    This inverts the design effect, 1 + (episodes per start − 1) × the intraclass correlation.
    Return None if there are too few starts ever to reach that size.
    """
    if starts is None:
        return effective_size
    start_count = len(np.unique(starts))
    if start_count == len(differences):
        return effective_size
    episodes_per_start = len(differences) / start_count
    correlation = min((design_effect(differences, starts) - 1) / (episodes_per_start - 1), 1.0)
    # However often they repeat, the starts are worth at most start_count / correlation episodes.
    headroom = 1 - effective_size * correlation / start_count
    if headroom <= 0:
        return None
    return effective_size * (1 - correlation) / headroom


def _round_up_to_two_digits(count: float) -> int:
    """Round up to two significant digits, so that 1,234 becomes 1,300."""
    unit = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / unit) * unit
