"""A grid's closing table."""

from collections.abc import Mapping, Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from vlatune.sweep.results import CellResult, GridResult


def plain_console(output: TextIO) -> Console:
    # Wider than any table: a narrow terminal should wrap the lines, and never cut a figure.
    return Console(file=output, width=400, markup=False, highlight=False, emoji=False)


def table_of(rows: Sequence[Mapping[str, str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in rows[0]:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*row.values())
    return table


def print_grid(result: GridResult, output: TextIO) -> None:
    rows = [_columns(cell) for cell in result.cells]
    fixed = [knob for knob in ("solver", "noise") if len({row[knob] for row in rows}) == 1]
    shown = [name for name in rows[0] if name not in fixed]
    console = plain_console(output)
    shared = [f"{knob} {rows[0][knob]}" for knob in fixed]
    console.out(", ".join([f"{result.cells[0].episodes:,} episodes a cell", *shared]))
    console.print(table_of([{name: row[name] for name in shown} for row in rows]))
    console.out()
    if found := result.interaction:
        (short, long), (shallow, deep), (low, high) = found.s, found.N, found.ci
        where = "".join(f", {getattr(found, k)}" for k in ("solver", "noise") if k not in fixed)
        console.out(
            f"Interaction (s {short} to {long}, N {deep} to {shallow}{where}): "
            f"{found.estimate * 100:+.1f} pp, 95% interval {low * 100:+.1f} to {high * 100:+.1f}"
        )
    console.out(result.verdict, style="bold")
    console.out(f"Run: {result.run}")


def _columns(cell: CellResult) -> dict[str, str]:
    low, high = cell.success_ci
    return {
        "s": str(cell.s),
        "N": str(cell.N),
        "solver": cell.solver,
        "noise": cell.noise,
        "success": f"{cell.success:.1%}",
        "95% interval": f"{low * 100:.1f} to {high * 100:.1f}",
        "reward": f"{cell.reward:.3f}",
        "latency ms": f"{cell.latency_ms:.2f}",
        "ms/step": f"{cell.ms_per_step:.3f}",
        "NFE/step": f"{cell.nfe_per_step:.2f}",
        "spread": f"{cell.spread:.2f}",
    }
