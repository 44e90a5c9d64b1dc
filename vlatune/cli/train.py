"""`vlatune train`."""

import json
import shlex
from typing import Any

import click

from vlatune.cli.console import command
from vlatune.cli.options import drop_unset, options_from
from vlatune.train.options import TrainOptions


@click.command()
@options_from(TrainOptions)
def train(as_json: bool, **given: Any) -> None:
    """Train a small policy on demonstrations. Running the same command again resumes it."""
    with command("The same command resumes.") as output:
        options = TrainOptions.parse(drop_unset(given))

        from vlatune.report.progress import progress_bar
        from vlatune.train import run

        with progress_bar() as show_progress:
            summary = run.train(
                options,
                lambda step, loss, share: show_progress(share, f"step {step:,}, loss {loss:.3f}"),
            )
        if as_json:
            print(json.dumps(summary), file=output)
            return
        sweep_command = f"vlatune grid --model {shlex.quote(summary['model'])}"
        if options.env is None:
            sweep_command += " --env NAME"
        print(f"Final loss {summary['loss']:.3f}. To sweep it: {sweep_command}", file=output)
