"""`vlatune spread`.

N is the number of solver steps.
"""

from typing import Any

import click

from vlatune.cli.console import command, print_result
from vlatune.cli.options import options_from
from vlatune.sweep.options import SpreadOptions


@click.command(short_help="Show how the sampled chunks scatter at each N and solver.")
@options_from(SpreadOptions, exclude=["sim"])
def spread(as_json: bool, **given: Any) -> None:
    """Show how the sampled chunks scatter at each N and solver.

    Every N and solver gets the same observations and the same noise.
    """
    with command("Nothing was saved.") as output:
        options = SpreadOptions.gather(None, given)

        from vlatune.api import spread_with_plot
        from vlatune.report.progress import counting_bar
        from vlatune.report.terminal import print_spread

        with counting_bar("observations") as progress:
            result = spread_with_plot(options, None, progress)
        print_result(result, as_json, print_spread, output)
