"""`vlatune report`."""

import json
from typing import Annotated

import typer

from vlatune.cli.console import command
from vlatune.cli.options import Json, takes


@takes(out=("DIR", "Default: the run's folder; under reports/ for several or a read-only one."))
def report(
    runs: Annotated[list[str], typer.Argument(help="Runs' folders.", show_default=False)],
    as_json: Json = False,
    **given: str | None,
) -> None:
    """Write one offline page, with CSV and JSON, from stored runs. Several are compared."""
    with command("The runs are as they were.") as output:
        from vlatune.report.page import write_report

        found = write_report(runs, given["out"])
        if as_json:
            print(json.dumps(found), file=output)
            return
        for run in found["runs"]:
            print(
                *(f"{run['run']}: {text}" for text in run["recommendations"]), sep="\n", file=output
            )
        if found["verdict"]:
            print(found["verdict"], file=output)
        if differing := ", ".join(found["protocol_differences"]):
            print(f"The runs are not directly comparable: they differ in {differing}.", file=output)
        print(f"Report: {found['report']}", file=output)
