"""`vlatune export`."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from vlatune.cli.console import command
from vlatune.cli.options import drop_unset, options_from
from vlatune.commands.options import ExportOptions


@click.command()
@options_from(ExportOptions)
def export(as_json: bool, **given: Any) -> None:
    """Write a policy as ONNX graphs, and check them against torch."""
    with command("Nothing is kept.") as output:
        options = ExportOptions.parse(drop_unset(given))

        from vlatune.commands.export import export as write_export
        from vlatune.envs.registry import canonical_name

        env = canonical_name(options.env) if options.env else None
        summary = write_export(options.model, Path(options.out).expanduser(), env)
        if as_json:
            print(json.dumps(summary), file=output)
            return
        print(
            f"The export agrees with torch within {summary['largest_difference']:.1e}, and takes "
            f"{summary['bytes'] / 1e6:,.1f} MB. To use it: --model {shlex.quote(summary['model'])}",
            file=output,
        )
