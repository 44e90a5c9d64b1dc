"""Each command's closing table."""

from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from vlatune.commands.bench import BenchResult
from vlatune.commands.spread import SpreadResult
from vlatune.commands.tune import TuneResult
from vlatune.control.setting import KNOBS
from vlatune.report.columns import cell_rows, interval, knob_columns, number
from vlatune.runs.results import GridResult

SPREAD_COLUMNS = {
    "radius": "radius",
    "radius_ratio": "ratio",
    "center_shift": "centre shift",
    "corridor_width": "corridor",
    "shape_change": "shape change",
    "gripper_radius": "gripper",
    "open_loop_error": "open-loop error",
}


def print_table(rows: Sequence[Mapping[str, str]], output: TextIO) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in rows[0]:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(*row.values())
    # Wider than any table: a narrow terminal should wrap the lines, and never cut a figure.
    Console(file=output, width=400, markup=False, highlight=False, emoji=False).print(table)
    print(file=output)


def print_grid(result: GridResult, output: TextIO) -> None:
    rows = cell_rows(result.cells)
    shared = []  # the knobs that have no column, because every cell has the same value
    for name, knob in KNOBS.items():
        value = getattr(result.cells[0], name)
        if name not in rows[0] and value and (knob.is_basic or value != knob.default):
            shared.append(f"{name} {value}")
    print(f"{result.cells[0].episodes:,} episodes a cell", *shared, sep=", ", file=output)
    print_table(rows, output)
    if found := result.interaction:
        (short, long), (shallow, deep) = found.s, found.N
        where = f", {found.where}" * bool(found.where)
        print(
            f"Interaction (s {short} to {long}, N {deep} to {shallow}{where}): "
            f"{found.estimate * 100:+.1f} pp, 95% interval {interval(found.ci, '+.1f')}",
            file=output,
        )
    print(result.verdict, f"Run: {result.run}", sep="\n", file=output)


def print_tune(result: TuneResult, output: TextIO) -> None:
    rows = knob_columns([entrant.setting for entrant in result.race])
    for row, entrant in zip(rows, result.race, strict=True):
        row["episodes"] = f"{entrant.episodes:,}" if entrant.episodes else "too slow"
        row |= {"success": number(entrant.success, ".1%"), "ms/step": f"{entrant.ms_per_step:.3f}"}
    print(f"The race; {result.episodes_used:,} episodes were used in all", file=output)
    print_table(rows, output)
    costs = (
        f"{result.ms_per_step:.3g} ms a step; the default takes {result.default_ms_per_step:.3g}"
    )
    print(result.summary, f"Profile: {result.profile} ({costs})", sep="\n", file=output)


def print_spread(result: SpreadResult, output: TextIO) -> None:
    def figure(row: Mapping[str, Any], name: str) -> str:
        edges = row[f"{name}_ci"]
        return number(row[name], ".3f") + (f" ± {(edges[1] - edges[0]) / 2:.3f}" if edges else "")

    rows = []
    present = [
        name for name in SPREAD_COLUMNS if any(vars(r)[name] is not None for r in result.rows)
    ]
    for row in result.rows:
        rows.append({"N": number(row.N, ""), "solver": number(row.solver, "")})
        for name in present:
            rows[-1][SPREAD_COLUMNS[name]] = figure(vars(row), name)
            if name == "radius_ratio":
                rows[-1]["if Gaussian"] = number(row.gaussian_radius_ratio, ".3f")
    against = f"; against Euler at N={result.reference['N']}" * bool(result.reference["N"])
    print(
        f"{result.samples} samples at each of {result.observations} observations, "
        f"s={result.s}{against}",
        file=output,
    )
    print_table(rows, output)
    print(
        f"± is half of the 95% interval. The fans and all figures are in {result.folder}",
        file=output,
    )


def print_bench(result: BenchResult, output: TextIO) -> None:
    engine = f", {result.engine} engine" if result.engine else ""
    print(f"{result.device}, {result.dtype}{engine}; batch 1, in ms", file=output)
    rows = []
    for row in result.rows:
        times = {key: ms for key, ms in vars(row).items() if key.endswith("_ms")}
        rows.append({"N": number(row.N, ""), "solver": number(row.solver, "")})
        rows[-1] |= {key.removesuffix("_ms"): number(ms, ",.2f") for key, ms in times.items()}
        rows[-1] |= {"joules": number(row.joules, ".3g"), "calls": f"{row.calls:,}"}
    print_table(rows, output)
    rates = [
        {
            "batch": str(row.batch),
            "N": number(row.N, ""),
            "ms": f"{row.ms:,.2f}",
            "observations/s": f"{row.observations_per_second:,.2f}",
        }
        for row in result.throughput
    ]
    print_table(rates, output)
    device = f", and {result.peak_device_gb:.2f} GB on the GPU" if result.peak_device_gb else ""
    print(f"Peak memory: {result.peak_host_gb:.2f} GB on the host{device}", file=output)
