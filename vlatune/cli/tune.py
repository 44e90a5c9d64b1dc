"""`vlatune tune`.

A profile is the TOML file in which `vlatune tune` saves a setting.
"""

from typing import Any

import click

from vlatune.cli.console import command, print_result
from vlatune.cli.options import options_from
from vlatune.sweep.options import TuneOptions


@click.command(short_help="Find the best setting with few episodes, and write a profile.")
@click.argument("file", required=False)
@options_from(TuneOptions)
def tune(file: str | None, as_json: bool, **given: Any) -> None:
    """Find the best setting with few episodes, and write a profile for `vlatune serve`.

    Running the same command again resumes it.

    FILE is a grid file, or the name of one that comes with vlatune. Options override its keys.
    """
    with command("Finished episodes are stored; the same command resumes.") as output:
        options = TuneOptions.gather(file, given)

        from vlatune.api import tune_with_report
        from vlatune.report.progress import episode_bar
        from vlatune.report.terminal import print_tune

        with episode_bar() as progress:
            result = tune_with_report(options, None, progress)
        print_result(result, as_json, print_tune, output)
