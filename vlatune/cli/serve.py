"""`vlatune serve`."""

import json
from typing import Any

import click

from vlatune.cli.console import command
from vlatune.cli.options import drop_unset, options_from
from vlatune.serve.options import ServeOptions


@click.command(short_help="Serve a policy to a robot's client, or drive a robot.")
@options_from(ServeOptions)
def serve(as_json: bool, **given: Any) -> None:
    """Serve a policy to vlatune.Client and to openpi's and GR00T's clients, or drive a robot."""
    if_interrupted = "The arm is at rest." if given["robot"] else "The server has stopped."
    with command(if_interrupted) as output:
        options = ServeOptions.parse(drop_unset(given))
        if options.robot:
            from vlatune.serve.robot import drive

            episodes = drive(options)
            if as_json:
                print(json.dumps({"episodes": episodes}), file=output)
            return

        from vlatune.report.progress import status_line
        from vlatune.serve import server

        def on_ready(server_info: dict[str, Any]) -> None:
            if as_json:
                print(json.dumps(server_info), file=output, flush=True)

        with status_line() as show_status:
            server.serve(options, on_ready, show_status)
