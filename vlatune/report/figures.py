"""Chooses the figures of a report, and writes their titles and captions. `plots` draws them.

A cell is one setting (a value for each knob) in a grid. s is the number of actions executed from
each chunk, and N is the number of solver steps.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vlatune.report import plots
from vlatune.report.findings import CellRow, RunReport
from vlatune.report.plots import COLORS, GRAY, Series, svg
from vlatune.stats.intervals import format_interval

MAX_DIFFERENCES = 24  # The most cells in the figure of paired differences.
BOX_PLOT_CAPTION = "The median, the middle half, and the 5th to the 95th percentile."


class FigurePanel(NamedTuple):
    """A figure on the page, with its text."""

    title: str
    caption: str
    svg: str
    legend: Sequence[Series] = ()


class BarChart(NamedTuple):
    """Describes a bar chart of one field of `CellResult`."""

    field: str
    title: str
    axis_label: str
    caption: str


RUN_BAR_CHARTS = (
    BarChart(
        field="success",
        title="Success",
        axis_label="Share of episodes solved",
        caption="The table has the intervals.",
    ),
    BarChart(
        field="ms_per_step",
        title="Amortized latency",
        axis_label="ms per step",
        caption="Mean latency divided by s.",
    ),
)
CELL_BAR_CHARTS = (
    BarChart(
        field="seam_jump",
        title="Seam jump",
        axis_label="Ratio",
        caption="The change in action between chunks, divided by the change within a chunk.",
    ),
    BarChart(
        field="reversal_rate",
        title="Reversal rate",
        axis_label="Share",
        caption="How often an action axis changes direction from one step to the next.",
    ),
    BarChart(
        field="spread",
        title="Spread",
        axis_label="Radius, in the model's units",
        caption="How far samples lie from their mean.",
    ),
)


def run_panels(run: RunReport) -> Iterator[FigurePanel]:
    """Yield the figures that compare the cells of one run."""
    shown = _assign_colors(run.shown, [entry.name for entry in run.shown])
    colors = {series.entry.cell: series.color for series in shown}
    all_cells = [Series(entry.name, colors.get(entry.cell, GRAY), entry) for entry in run.entries]
    largest_grid = max(run.s_by_N_grids().values(), key=len)
    if len({entry.cell.s for entry in largest_grid}) > 1:
        yield _interaction_panel(run, largest_grid)
    yield _frontier_panel(all_cells, shown)
    best_entries = [entry for entry in run.ranked if entry.difference][:MAX_DIFFERENCES]
    compared = [series for series in all_cells if series.entry in best_entries]
    if compared:
        baselines = "; ".join(str(group.baseline) for group in run.delay_groups)
        yield FigurePanel(
            "Paired differences",
            f"From {baselines}, on the same episodes. The 95% intervals all hold at once.",
            svg(plots.differences, compared, rows=len(compared)),
        )
    yield from _cell_panels(shown)
    yield from _training_panels([shown[0]._replace(name=run.about.model)])


def comparison_panels(runs: Sequence[RunReport], names: Sequence[str]) -> Iterator[FigurePanel]:
    """Yield the figures that compare runs. All but the frontier show just each recommended cell."""
    shown = _assign_colors([run.recommended for run in runs], names)
    all_cells = [
        series._replace(entry=entry)
        for series, run in zip(shown, runs, strict=True)
        for entry in run.entries
    ]
    yield _frontier_panel(all_cells, shown)
    yield from _bar_panels(shown, RUN_BAR_CHARTS)
    yield from _cell_panels(shown)
    yield from _training_panels(shown)


def _assign_colors(entries: Sequence[CellRow], names: Sequence[str]) -> list[Series]:
    return [
        Series(name, color, entry)
        for name, color, entry in zip(names, itertools.cycle(COLORS), entries)
    ]


def _training_panels(shown: Sequence[Series]) -> Iterator[FigurePanel]:
    """Yield a figure of training losses, if any of the models recorded them."""
    trained = [series for series in shown if series.entry.run_results.about.training.get("losses")]
    if trained:
        caption = "Each family has a loss of its own, so compare their shapes and not their levels."
        yield FigurePanel("Training loss", caption, svg(plots.losses, trained), legend=trained)


def _interaction_panel(run: RunReport, grid: Sequence[CellRow]) -> FigurePanel:
    """Return the figure of success against s, with a line for each N in `grid`."""
    all_N = sorted({entry.cell.N for entry in grid})
    if len(all_N) > len(COLORS):  # Keep the lowest values, and the highest.
        all_N = [*all_N[: len(COLORS) - 1], all_N[-1]]
    lines = [
        [Series(f"N={N}", color, entry) for entry in grid if entry.cell.N == N]
        for N, color in zip(all_N, COLORS, strict=False)
    ]
    caption = "Where the lines are not parallel, the best N depends on s."
    effect = run.interaction
    if effect:
        short_s, long_s = effect.s
        low_N, high_N = effect.N
        caption += (
            f" The effect of going from N={high_N} to {low_N} at s={long_s}, minus that at "
            f"s={short_s}, is {effect.estimate * 100:+.1f} pp "
            f"(95% interval {format_interval(effect.ci, '+.1f')})."
        )
    legend = [line[0] for line in lines]
    return FigurePanel("Interaction", caption, svg(plots.interaction, lines), legend=legend)


def _frontier_panel(all_cells: Sequence[Series], legend: Sequence[Series]) -> FigurePanel:
    return FigurePanel(
        title="Success against latency",
        caption="The gray line is the Pareto frontier: the best success at each cost or less.",
        svg=svg(plots.frontier, all_cells),
        legend=legend,
    )


def _cell_panels(shown: Sequence[Series]) -> Iterator[FigurePanel]:
    """Yield the figures that have a curve or a row for each of the `shown` cells."""
    entries = [series.entry for series in shown]
    reward_curves = [entry.reward_by_step for entry in entries]
    yield FigurePanel(
        title="Reward over steps",
        caption="Each episode's best reward so far, averaged.",
        svg=svg(plots.curves, shown, reward_curves, "Mean best reward"),
        legend=shown,
    )
    solved_curves = [entry.solved_by_step for entry in entries]
    yield FigurePanel(
        title="Time to success",
        caption="The success rate that a shorter step limit would give.",
        svg=svg(plots.curves, shown, solved_curves, "Solved", is_share=True),
        legend=shown,
    )
    yield FigurePanel(
        title="Distribution of maximum reward",
        caption="Lower and to the right is better.",
        svg=svg(plots.distributions, shown),
        legend=shown,
    )
    max_rewards = [entry.max_rewards for entry in entries]
    yield FigurePanel(
        title="Maximum reward",
        caption=BOX_PLOT_CAPTION,
        svg=svg(plots.boxes, shown, max_rewards, "Maximum reward", rows=len(shown)),
    )
    timings = [entry.timings_ms for entry in entries]
    yield FigurePanel(
        title="Latency",
        caption=f"Warm calls at batch size 1. {BOX_PLOT_CAPTION}",
        svg=svg(plots.boxes, shown, timings, "ms per call", rows=len(shown)),
    )
    yield from _bar_panels(shown, CELL_BAR_CHARTS)


def _bar_panels(shown: Sequence[Series], charts: Sequence[BarChart]) -> Iterator[FigurePanel]:
    """Yield each chart for which any of the `shown` cells has a value."""
    for chart in charts:
        all_values = {series: getattr(series.entry.result, chart.field) for series in shown}
        measured = [series for series in shown if all_values[series] is not None]
        if measured:
            values = [all_values[series] for series in measured]
            image = svg(plots.bars, measured, values, chart.axis_label, rows=len(measured))
            yield FigurePanel(chart.title, chart.caption, image)
