"""A cell's figures as text, for the terminal's table and the page's."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlatune.control.setting import KNOBS, short_name
from vlatune.runs.results import CellResult

ABSENT = "–"


def number(value: float | str | None, form: str) -> str:
    return ABSENT if value is None else format(value, form)


def interval(edges: Sequence[float], form: str = ".1f") -> str:
    """In percent, or percentage points."""
    return f"{edges[0] * 100:{form}} to {edges[1] * 100:{form}}"


def knob_columns(settings: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """s, N, and each other knob that varies."""
    varied = [k for k in KNOBS if k in "sN" or len({setting[k] for setting in settings}) > 1]
    return [
        {knob: number(short_name(setting[knob]), "") for knob in varied} for setting in settings
    ]


def paired_rows(paired: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    return [
        {"run": one["run"], **knobs, "episodes": f"{one['episodes']:,}"}
        | {"difference, pp": f"{one['difference'] * 100:+.1f}"}
        | {"95% interval": interval(one["ci"], "+.1f")}
        for one, knobs in zip(paired, knob_columns(paired), strict=True)
    ]


def cell_rows(cells: Sequence[CellResult]) -> list[dict[str, str]]:
    rows = knob_columns([vars(cell) for cell in cells])
    is_joined = any(cell.delay or cell.join != "splice" for cell in cells)
    is_uneven = len({cell.episodes for cell in cells}) > 1
    for row, cell in zip(rows, cells, strict=True):
        row |= {"episodes": f"{cell.episodes:,}"} if is_uneven else {}
        row |= {
            "success": f"{cell.success:.1%}",
            "95% interval": interval(cell.success_ci),
            "reward": f"{cell.reward:.3f}",
            "latency ms": f"{cell.latency_ms:.2f}",
            "ms/step": f"{cell.ms_per_step:.3f}",
            "NFE/step": number(cell.nfe_per_step, ".2f"),
            "spread": number(cell.spread, ".2f"),
        }
        if any(cell.joules_per_step for cell in cells):
            row["J/step"] = number(cell.joules_per_step, ".3g")
        if any(cell.first_action_ms for cell in cells):
            row["first action ms"] = f"{cell.first_action_ms or cell.latency_ms:.2f}"
        if any("cycles" in cell.counts for cell in cells):
            row |= {name: f"{cell.counts.get(name, 0):,}" for name in ("clips", "vetoes")}
            row["stops"] = f"{cell.counts.get('stops', 0) / cell.counts.get('cycles', 1):.1%}"
        if is_joined:
            row |= {"seam jump": number(cell.seam_jump, ".2f"), "starved": f"{cell.starved:.0%}"}
    return rows
