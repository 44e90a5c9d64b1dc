"""`vlatune check`."""

import json
from typing import Any

import click

from vlatune.cli.console import command
from vlatune.cli.options import options_from
from vlatune.sweep.options import RunOptions

OUT_HELP = "The folder for the picture of what the model sees. Default: reports/."


@click.command(short_help="Try the checkpoint, the device and the simulator or robot once.")
@options_from(RunOptions, exclude=["workers"], help={"out": OUT_HELP})
def check(as_json: bool, **given: Any) -> None:
    """Try the checkpoint, the device and the simulator or robot once, and print what was found."""
    with command("Nothing was changed.") as output:
        options = RunOptions.gather(None, given)

        from vlatune.commands.check import check as run_checks

        if as_json:
            print(json.dumps(dict(run_checks(options))), file=output)
            return
        for topic, finding in run_checks(options):
            print(f"{topic:<20}{finding}", file=output, flush=True)
        print("Every check passed.", file=output)
