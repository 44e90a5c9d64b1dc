"""Draws the report's figures as SVG that fits a phone and follows the page's light or dark theme.

Each drawing function takes the axes to draw on. `svg` creates those axes and calls it.

A cell is one setting (a value for each knob) in a grid. s is the number of actions executed from
each chunk, and N is the number of solver steps.
"""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from vlatune.arrays import Array
from vlatune.report.findings import CellRow

# These stay distinct on white and on near-black, and with the common kinds of color blindness.
COLORS = ("#3987e5", "#e8832a", "#1baf7a", "#d55181", "#9085e9", "#b09a00", "#2fb6d4", "#a8704a")
GRAY = "#8a8a8a"
TEXT_COLOR = "#010203"  # A placeholder, which `svg` replaces with the page's own text color.
STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": GRAY,
    "axes.grid": True,
    "axes.labelcolor": TEXT_COLOR,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 10,
    "grid.alpha": 0.2,
    "grid.color": GRAY,
    "svg.fonttype": "none",
    "svg.hashsalt": "vlatune",
    "text.color": TEXT_COLOR,
    "text.parse_math": False,
    "xtick.color": TEXT_COLOR,
    "ytick.color": TEXT_COLOR,
}
WIDTH_INCHES = 4.2
HEIGHT_INCHES = 2.9
ROW_HEIGHT_INCHES = 0.36
CURVE_POINTS = 200  # The most points drawn per curve.
MAX_ROW_NAME_LENGTH = 60
# An axis of shares spans at least this, so that whole percents can label it.
MIN_SHARE_RANGE = 0.06


class Series(NamedTuple):
    """A cell as it appears in a figure: its label, its color and its data."""

    name: str
    color: str
    entry: CellRow


def svg(draw: Callable[..., None], *data: Any, rows: int | None = None, **options: Any) -> str:
    """Call `draw(axes, *data, **options)` on a new figure, and return it as an <svg> element.

    With `rows`, the figure is sized for that many labeled rows, and has no y axis.
    """
    # The axes leave 0.5 inches below them for the x label, and 0.1 above.
    height = HEIGHT_INCHES if rows is None else 0.65 + ROW_HEIGHT_INCHES * rows
    left_margin = 0.18 if rows is None else 0.04
    buffer = io.StringIO()
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        # A glyph that matplotlib lacks does no harm: the browser draws the text in its own fonts.
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((WIDTH_INCHES, height))
        axes = figure.add_axes((left_margin, 0.5 / height, 0.96 - left_margin, 1 - 0.6 / height))
        draw(axes, *data, **options)
        figure.savefig(buffer, format="svg", transparent=True)
    document = buffer.getvalue()
    element = document[document.index("<svg") :].replace(TEXT_COLOR, "currentColor")
    return re.sub(r"<metadata>.*</metadata>", "", element, count=1, flags=re.DOTALL)


def interaction(axes: Axes, lines: Sequence[Sequence[Series]]) -> None:
    """Plot success against s with its confidence band. Each of `lines` holds the cells of one N."""
    for line in lines:
        color = line[0].color
        s = [series.entry.result.s for series in line]
        success, low, high = _success_with_interval(line)
        axes.plot(s, success, "o-", color=color, markersize=4)
        axes.fill_between(s, low, high, color=color, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _label_axes(axes, "s, actions run from each chunk", "Success", is_share=True)


def frontier(axes: Axes, all_cells: Sequence[Series]) -> None:
    """Plot each cell's success against its cost on a log scale, with the Pareto frontier."""
    cost = np.array([series.entry.result.ms_per_step for series in all_cells])
    success, low, high = _success_with_interval(all_cells)
    by_cost = np.argsort(cost, kind="stable")
    best_so_far = np.maximum.accumulate(success[by_cost])
    axes.step(cost[by_cost], best_so_far, where="post", color=GRAY, linewidth=1)
    axes.vlines(cost, low, high, colors=_colors(all_cells), alpha=0.6)
    axes.scatter(cost, success, s=28, c=_colors(all_cells), zorder=3)
    axes.set_xscale("log")
    axes.set_xlim(cost.min() / 1.6, cost.max() * 1.6)
    decades = np.ptp(np.log10(cost))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2 else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    _label_axes(axes, "Amortized latency, ms per step", "Success", is_share=True)


def differences(axes: Axes, shown: Sequence[Series]) -> None:
    """Draw a forest plot: a row per cell, with its gain over the baseline and the 95% interval."""
    estimates = [series.entry.difference.gain for series in shown if series.entry.difference]
    gain, low, high = np.transpose(estimates) * 100
    rows = range(len(shown))
    axes.axvline(0, color=GRAY, linewidth=1)
    axes.hlines(rows, low, high, colors=_colors(shown), linewidth=2)
    axes.scatter(gain, rows, s=24, c=_colors(shown), zorder=3)
    _label_rows(axes, shown, "Change in success, percentage points")


def curves(
    axes: Axes,
    shown: Sequence[Series],
    values: Sequence[Array],
    y_label: str,
    is_share: bool = False,
) -> None:
    """Plot each cell's `values`, [steps], against the control step."""
    for series, curve in zip(shown, values, strict=True):
        steps = np.unique(np.linspace(0, len(curve) - 1, CURVE_POINTS).astype(int))
        axes.plot(steps, curve[steps], color=series.color)
    _label_axes(axes, "Control step", y_label, is_share)


def distributions(axes: Axes, shown: Sequence[Series]) -> None:
    """Plot the empirical cumulative distribution of each cell's maximum rewards."""
    shares = np.linspace(0, 1, CURVE_POINTS)
    for series in shown:
        axes.plot(np.quantile(series.entry.max_rewards, shares), shares, color=series.color)
    _label_axes(axes, "An episode's maximum reward", "Episodes at or below it", is_share=True)


def boxes(axes: Axes, shown: Sequence[Series], samples: Sequence[Any], x_label: str) -> None:
    """Draw a box plot of each cell's `samples`, with whiskers at the 5th and 95th percentiles."""
    percentiles = [np.percentile(sample, [5, 25, 50, 75, 95]) for sample in samples]
    p5, p25, median, p75, p95 = np.transpose(percentiles)
    rows = range(len(shown))
    axes.hlines(rows, p5, p95, colors=_colors(shown), linewidth=1)
    axes.hlines(rows, p25, p75, colors=_colors(shown), linewidth=7)
    axes.scatter(median, rows, s=70, c=TEXT_COLOR, marker="|", zorder=3)
    _label_rows(axes, shown, x_label)


def bars(axes: Axes, shown: Sequence[Series], values: Sequence[float], x_label: str) -> None:
    """Draw a horizontal bar for each cell's value."""
    axes.barh(range(len(shown)), values, height=0.3, color=_colors(shown))
    _label_rows(axes, shown, x_label)


def losses(axes: Axes, shown: Sequence[Series]) -> None:
    """Plot the training loss of each series' model."""
    for series in shown:
        steps, loss = np.transpose(series.entry.run_results.about.training["losses"])
        axes.plot(steps, loss, color=series.color)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    _label_axes(axes, "Training step", "Loss")


def _colors(shown: Sequence[Series]) -> list[str]:
    return [series.color for series in shown]


def _success_with_interval(shown: Sequence[Series]) -> tuple[Array, Array, Array]:
    """Return the cells' success rates, and the low and high ends of their intervals."""
    success = np.array([series.entry.result.success for series in shown])
    low, high = np.transpose([series.entry.result.success_ci for series in shown])
    return success, low, high


def _label_axes(axes: Axes, x_label: str, y_label: str, is_share: bool = False) -> None:
    """Label both axes. With `is_share`, the y axis is in percent, and stays near 0 to 100%."""
    axes.set(xlabel=x_label, ylabel=y_label)
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1, decimals=0))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        low, high = axes.get_ylim()
        bottom = max(min(low, high - MIN_SHARE_RANGE), -0.02)
        top = min(max(high, low + MIN_SHARE_RANGE), 1.02)
        axes.set_ylim(bottom, top)


def _label_rows(axes: Axes, shown: Sequence[Series], x_label: str) -> None:
    """Label the x axis, and write each name above its row, where it has the figure's full width."""
    for row, series in enumerate(shown):
        name = series.name[:MAX_ROW_NAME_LENGTH]
        axes.text(0, row - 0.25, name, size=9, transform=axes.get_yaxis_transform())
    axes.set(xlabel=x_label, yticks=[], ylim=(len(shown) - 0.6, -0.7))
    axes.spines.left.set_visible(False)
