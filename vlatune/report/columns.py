"""Formats results as rows of text, for the tables in the terminal and in the HTML report.

A row maps each column's heading to its text.

A cell is one setting (a value for each knob) in a grid. s is the number of actions executed from
each chunk, and N is the number of solver steps. NFE counts network evaluations, and "pp" means
percentage points.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from vlatune.control.knobs import KNOBS
from vlatune.control.setting import short_name
from vlatune.runs.results import CellResult
from vlatune.stats.intervals import format_interval

ABSENT = "–"  # Shown in place of a value that was not measured, or does not apply.
ALWAYS_SHOWN_KNOBS = ("s", "N")


def format_value(value: float | str | None, format_spec: str = "") -> str:
    """Format `value`, or return a dash if it is None."""
    return ABSENT if value is None else format(value, format_spec)


def knob_columns(settings: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Return a row per setting, with columns for s, N and every other knob that varies."""
    shown_knobs = [
        knob
        for knob in KNOBS
        if knob in ALWAYS_SHOWN_KNOBS or len({setting[knob] for setting in settings}) > 1
    ]
    return [
        {knob: format_value(short_name(setting[knob])) for knob in shown_knobs}
        for setting in settings
    ]


def paired_rows(paired: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Return a row for each difference in success rate between two runs at one setting.

    Each of `paired` has the knobs, "run", "episodes", "difference" and its interval, "ci".
    """
    return [
        {
            "run": pair["run"],
            **knobs,
            "episodes": f"{pair['episodes']:,}",
            "difference, pp": f"{pair['difference'] * 100:+.1f}",
            "95% interval": format_interval(pair["ci"], "+.1f"),
        }
        for pair, knobs in zip(paired, knob_columns(paired), strict=True)
    ]


def cell_rows(cells: Sequence[CellResult]) -> list[dict[str, str]]:
    """Return a row of knobs and figures per cell, without the columns that no cell needs."""
    episode_counts_differ = len({cell.episodes for cell in cells}) > 1
    has_energy = any(cell.joules_per_step for cell in cells)
    has_streaming = any(cell.first_action_ms for cell in cells)
    # Only a robot's safety filter counts "cycles", one for each chunk that it checks.
    has_safety_filter = any("cycles" in cell.counts for cell in cells)
    has_delay_or_join = any(cell.delay or cell.join != "splice" for cell in cells)
    rows = knob_columns([vars(cell) for cell in cells])
    for row, cell in zip(rows, cells, strict=True):
        if episode_counts_differ:
            row["episodes"] = f"{cell.episodes:,}"
        row["success"] = f"{cell.success:.1%}"
        row["95% interval"] = format_interval(cell.success_ci)
        row["reward"] = f"{cell.reward:.3f}"
        row["latency ms"] = f"{cell.latency_ms:.2f}"
        row["ms/step"] = f"{cell.ms_per_step:.3f}"
        row["NFE/step"] = format_value(cell.nfe_per_step, ".2f")
        row["spread"] = format_value(cell.spread, ".2f")
        if has_energy:
            row["J/step"] = format_value(cell.joules_per_step, ".3g")
        if has_streaming:
            row["first action ms"] = f"{cell.first_action_ms or cell.latency_ms:.2f}"
        if has_safety_filter:
            row["clips"] = f"{cell.counts.get('clips', 0):,}"
            row["vetoes"] = f"{cell.counts.get('vetoes', 0):,}"
            row["stops"] = f"{cell.counts.get('stops', 0) / cell.counts.get('cycles', 1):.1%}"
        if has_delay_or_join:
            row["seam jump"] = format_value(cell.seam_jump, ".2f")
            row["starved"] = f"{cell.starved:.0%}"
    return rows
