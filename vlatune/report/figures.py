"""Which figures a report has, and what each one's caption says."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vlatune.report import plots
from vlatune.report.findings import CellRow, RunReport
from vlatune.report.plots import COLOURS, GREY, Series, svg

MOST_DIFFERENCES = 24


class FigurePanel(NamedTuple):
    title: str
    caption: str
    svg: str
    legend: Sequence[Series] = ()


def coloured(entries: Sequence[CellRow], names: Sequence[str]) -> list[Series]:
    colours = (COLOURS[number % len(COLOURS)] for number in range(len(entries)))
    return list(map(Series, names, colours, entries))


def run_cards(run: RunReport) -> Iterator[FigurePanel]:
    shown = coloured(run.shown, [entry.name for entry in run.shown])
    colour = {series.entry.cell: series.colour for series in shown}
    everything = [Series(one.name, colour.get(one.cell, GREY), one) for one in run.entries]
    family = max(run.families().values(), key=len)
    if len({entry.cell.s for entry in family}) > 1:
        yield _interaction(run, family)
    yield _frontier(everything, shown)
    best = [entry for entry in run.ranked if entry.difference][:MOST_DIFFERENCES]
    if compared := [series for series in everything if series.entry in best]:
        baselines = "; ".join(str(delay_group.baseline) for delay_group in run.delay_groups)
        yield FigurePanel(
            "Paired differences",
            f"From {baselines}, on the same episodes. The 95% intervals all hold at once.",
            svg(plots.differences, compared, rows=len(compared)),
        )
    yield from _cell_cards(shown)
    yield from _training([shown[0]._replace(name=run.about.model)])


def comparison_cards(runs: Sequence[RunReport], names: Sequence[str]) -> Iterator[FigurePanel]:
    """Each run is shown by its recommended cell, except on the frontier."""
    shown = coloured([run.recommended for run in runs], names)
    everything = [
        series._replace(entry=entry)
        for series, run in zip(shown, runs, strict=True)
        for entry in run.entries
    ]
    yield _frontier(everything, shown)
    yield _bars(
        shown, "success", "Success", "Share of episodes solved", "The table has the intervals."
    )
    yield _bars(shown, "ms_per_step", "Amortized latency", "ms a step", "Mean latency over s.")
    yield from _cell_cards(shown)
    yield from _training(shown)


def _training(shown: Sequence[Series]) -> Iterator[FigurePanel]:
    if trained := [one for one in shown if one.entry.run_results.about.training.get("losses")]:
        caption = "Each family has a loss of its own, so compare their shapes and not their levels."
        yield FigurePanel("Training loss", caption, svg(plots.losses, trained), trained)


def _interaction(run: RunReport, family: Sequence[CellRow]) -> FigurePanel:
    steps = sorted({entry.cell.N for entry in family})
    steps = steps if len(steps) <= len(COLOURS) else [*steps[: len(COLOURS) - 1], steps[-1]]
    lines = [
        [Series(f"N={N}", colour, entry) for entry in family if entry.cell.N == N]
        for N, colour in zip(steps, COLOURS, strict=False)
    ]
    caption = "Where the lines are not parallel, the best N depends on s."
    if found := run.interaction:
        (short, long), (shallow, deep), (low, high) = found.s, found.N, found.ci
        caption += (
            f" The effect of going from N={deep} to {shallow} at s={long}, less that at "
            f"s={short}, is {found.estimate * 100:+.1f} pp "
            f"(95% interval {low * 100:+.1f} to {high * 100:+.1f})."
        )
    return FigurePanel(
        "Interaction", caption, svg(plots.interaction, lines), [line[0] for line in lines]
    )


def _frontier(everything: Sequence[Series], legend: Sequence[Series]) -> FigurePanel:
    caption = "The grey line is the frontier: the best success seen at each cost or less."
    return FigurePanel("Success against latency", caption, svg(plots.frontier, everything), legend)


def _cell_cards(shown: Sequence[Series]) -> Iterator[FigurePanel]:
    entries, rows = [series.entry for series in shown], len(shown)
    box = "The median, the middle half, and the 5th to the 95th percentile."
    rewards = svg(plots.curves, shown, [one.reward_by_step for one in entries], "Mean best reward")
    yield FigurePanel(
        "Reward over steps", "Each episode's best reward so far, averaged.", rewards, shown
    )
    solved = svg(plots.curves, shown, [one.solved_by_step for one in entries], "Solved")
    yield FigurePanel(
        "Time to success", "The success that a shorter limit would give.", solved, shown
    )
    spread = svg(plots.distributions, shown)
    yield FigurePanel(
        "Distribution of maximum reward", "Lower and to the right is better.", spread, shown
    )
    maxima = svg(plots.boxes, shown, [one.maxima for one in entries], "Maximum reward", rows=rows)
    yield FigurePanel("Maximum reward", box, maxima)
    timings = svg(plots.boxes, shown, [one.timings_ms for one in entries], "ms a call", rows=rows)
    yield FigurePanel("Latency", f"Warm calls at batch 1. {box}", timings)
    for figure in (
        (
            "seam_jump",
            "Seam jump",
            "Ratio",
            "The change in action between chunks, over that within one.",
        ),
        ("reversal_rate", "Reversal rate", "Share", "Steps and axes that change direction."),
        (
            "spread",
            "Spread",
            "Radius, in the model's units",
            "How far samples lie from their mean.",
        ),
    ):
        if known := [one for one in shown if getattr(one.entry.result, figure[0]) is not None]:
            yield _bars(known, *figure)


def _bars(shown: Sequence[Series], field: str, title: str, unit: str, caption: str) -> FigurePanel:
    values = [getattr(series.entry.result, field) for series in shown]
    return FigurePanel(title, caption, svg(plots.bars, shown, values, unit, rows=len(shown)))
