"""The `vlatune` command. Each subcommand imports what it needs only when it runs."""

from typing import Annotated

import typer

from vlatune.cli.bench import bench
from vlatune.cli.check import check
from vlatune.cli.export import export
from vlatune.cli.options import Debug
from vlatune.cli.report import report
from vlatune.cli.serve import serve
from vlatune.cli.spread import spread
from vlatune.cli.sweeps import grid, tune
from vlatune.cli.train import train
from vlatune.cli.video import video

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)
for command in (grid, spread, tune, report, video, serve, check, bench, export, train):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print(f"vlatune {importlib.metadata.version('vlatune')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    debug: Debug = False,
) -> None:
    """Tune a flow-matching robot policy's solver steps (N) and execution horizon (s) together."""


def main() -> None:
    app(prog_name="vlatune")
