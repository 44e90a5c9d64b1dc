"""The report's figures, as SVG that takes the page's text colour and fits a phone."""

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

from vlatune.report.findings import CellRow
from vlatune.spec import Array

# They can be told apart on white and on near-black, and with the common kinds of colour blindness.
COLOURS = ("#3987e5", "#e8832a", "#1baf7a", "#d55181", "#9085e9", "#b09a00", "#2fb6d4", "#a8704a")
GREY, INK = "#8a8a8a", "#010203"  # INK is swapped for the page's colour
STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "text.parse_math"), False),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), GREY),
    "svg.fonttype": "none",
    "svg.hashsalt": "vlatune",
    "font.size": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.2,
}
WIDTH, HEIGHT, ROW = 4.2, 2.9, 0.36  # inches
CURVE_POINTS = 200


class Series(NamedTuple):
    name: str
    colour: str
    entry: CellRow


def svg(draw: Callable[..., None], *data: Any, rows: int | None = None) -> str:
    """`draw(axes, *data)`. With `rows`, the figure is a list of that many named rows."""
    height = HEIGHT if rows is None else 0.65 + ROW * rows
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        figure = Figure((WIDTH, height))
        left = 0.18 if rows is None else 0.04
        draw(figure.add_axes((left, 0.5 / height, 0.96 - left, 1 - 0.6 / height)), *data)
        figure.savefig(text := io.StringIO(), format="svg", transparent=True)
    body = text.getvalue().partition("<svg")[2].replace(INK, "currentColor")
    return "<svg" + re.sub(r"<metadata>.*</metadata>", "", body, count=1, flags=re.DOTALL)


def interaction(axes: Axes, lines: Sequence[Sequence[Series]]) -> None:
    for line in lines:
        results, colour = [series.entry.result for series in line], line[0].colour
        s, rates = [one.s for one in results], [one.success for one in results]
        low, high = np.transpose([one.success_ci for one in results])
        axes.plot(s, rates, "o-", color=colour, markersize=4)
        axes.fill_between(s, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _label(axes, "s, actions run from each chunk", "Success", is_share=True)


def frontier(axes: Axes, everything: Sequence[Series]) -> None:
    results = [series.entry.result for series in everything]
    cost, rate = np.transpose([(one.ms_per_step, one.success) for one in results])
    order = np.argsort(cost, kind="stable")
    axes.step(
        cost[order], np.maximum.accumulate(rate[order]), where="post", color=GREY, linewidth=1
    )
    colours = [series.colour for series in everything]
    low, high = np.transpose([one.success_ci for one in results])
    axes.vlines(cost, low, high, colours, alpha=0.6)
    axes.scatter(cost, rate, 28, colours, zorder=3)
    axes.set_xscale("log")
    axes.set_xlim(cost.min() / 1.6, cost.max() * 1.6)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if np.ptp(np.log10(cost)) < 2 else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    _label(axes, "Amortized latency, ms a step", "Success", is_share=True)


def differences(axes: Axes, shown: Sequence[Series]) -> None:
    gains = [series.entry.difference.gain for series in shown if series.entry.difference]
    gain, low, high = np.transpose(gains) * 100
    colours, rows = [series.colour for series in shown], range(len(shown))
    axes.axvline(0, color=GREY, linewidth=1)
    axes.hlines(rows, low, high, colours, linewidth=2)
    axes.scatter(gain, rows, 24, colours, zorder=3)
    _name_rows(axes, shown, "Change in success, percentage points")


def curves(axes: Axes, shown: Sequence[Series], values: Sequence[Array], what: str) -> None:
    for series, curve in zip(shown, values, strict=True):
        steps = np.unique(np.linspace(0, len(curve) - 1, CURVE_POINTS).astype(int))
        axes.plot(steps, curve[steps], color=series.colour)
    _label(axes, "Control step", what, is_share=what == "Solved")


def distributions(axes: Axes, shown: Sequence[Series]) -> None:
    shares = np.linspace(0, 1, CURVE_POINTS)
    for series in shown:
        axes.plot(np.quantile(series.entry.maxima, shares), shares, color=series.colour)
    _label(axes, "An episode's maximum reward", "Episodes at or below it", is_share=True)


def boxes(axes: Axes, shown: Sequence[Series], samples: Sequence[Any], what: str) -> None:
    """The median, the middle half, and the 5th to the 95th percentile."""
    low, lower, median, upper, high = np.transpose(
        [np.percentile(sample, [5, 25, 50, 75, 95]) for sample in samples]
    )
    colours, rows = [series.colour for series in shown], range(len(shown))
    axes.hlines(rows, low, high, colours, linewidth=1)
    axes.hlines(rows, lower, upper, colours, linewidth=7)
    axes.scatter(median, rows, 70, INK, marker="|", zorder=3)
    _name_rows(axes, shown, what)


def bars(axes: Axes, shown: Sequence[Series], values: Sequence[float], what: str) -> None:
    axes.barh(range(len(shown)), values, 0.3, color=[series.colour for series in shown])
    _name_rows(axes, shown, what)


def losses(axes: Axes, shown: Sequence[Series]) -> None:
    for series in shown:
        steps, loss = np.transpose(series.entry.run_results.about.training["losses"])
        axes.plot(steps, loss, color=series.colour)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    _label(axes, "Training step", "Loss")


def _label(axes: Axes, across: str, up: str, is_share: bool = False) -> None:
    axes.set(xlabel=across, ylabel=up)
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        low, high = axes.get_ylim()
        axes.set_ylim(max(min(low, high - 0.06), -0.02), min(max(high, low + 0.06), 1.02))


def _name_rows(axes: Axes, shown: Sequence[Series], across: str) -> None:
    """Above each row, where a long name has the whole width."""
    for row, series in enumerate(shown):
        axes.text(0, row - 0.25, series.name[:60], size=9, transform=axes.get_yaxis_transform())
    axes.set(xlabel=across, yticks=[], ylim=(len(shown) - 0.6, -0.7))
    axes.spines.left.set_visible(False)
