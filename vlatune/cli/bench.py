"""`vlatune bench`."""

from typing import Any

import click

from vlatune.cli.console import command, print_result
from vlatune.cli.options import drop_unset, options_from
from vlatune.commands.options import BenchOptions


@click.command()
@options_from(BenchOptions)
def bench(as_json: bool, **given: Any) -> None:
    """Measure a policy's latency, throughput, memory and energy."""
    with command("Nothing was changed.") as output:
        options = BenchOptions.parse(drop_unset(given))

        from vlatune.commands.bench import run_bench
        from vlatune.report.terminal import print_bench

        print_result(run_bench(options), as_json, print_bench, output)
