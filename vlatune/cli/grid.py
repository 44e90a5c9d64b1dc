"""`vlatune grid`."""

from typing import Any

from vlatune.cli.console import command, print_result
from vlatune.cli.options import SWEEP, GridFile, Json, NoReport, Sim, takes


@takes(*SWEEP, episodes=("COUNT", "Per task and cell. Default: the benchmark's."))
def grid(
    file: GridFile = None,
    sim: Sim = False,
    no_report: NoReport = False,
    as_json: Json = False,
    **given: Any,
) -> None:
    """Sweep (s, N, solver) in closed loop. The same command resumes."""
    given |= {"sim": sim or None, "report": False if no_report else None}
    with command("Finished episodes are stored; the same command resumes.") as output:
        from vlatune.sweep.options import GridOptions

        GridOptions.gather(file, given)  # a typo is reported before torch loads

        from vlatune import api
        from vlatune.report.progress import episode_bar
        from vlatune.report.terminal import print_grid

        with episode_bar() as progress:
            result = api.grid(file, progress=progress, **given)
        print_result(result, as_json, print_grid, output)
