"""`vlatune bench`."""

from vlatune.cli.console import command, print_result
from vlatune.cli.options import MODEL, Json, drop_unset, takes


@takes(
    *MODEL,
    "N",
    "solver",
    batch=("LIST", "Batch sizes for throughput. Default: 1, 8, 32; 1, 2 for a VLA on a CPU."),
    size=("H,W", "Of each camera's frames. Default: 256,256."),
    prompt=("TEXT", "The instruction. Default: a typical one."),
    seconds=("NUMBER", "To time each row for. Default: 1."),
)
def bench(as_json: Json = False, **given: str | None) -> None:
    """Measure latency by stage, throughput, memory and energy."""
    with command("Nothing was changed.") as output:
        from vlatune.commands.bench import BenchOptions, run_bench
        from vlatune.report.terminal import print_bench

        print_result(run_bench(BenchOptions.parse(drop_unset(given))), as_json, print_bench, output)
