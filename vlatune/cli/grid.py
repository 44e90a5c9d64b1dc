"""`vlatune grid`."""

from vlatune.cli.console import command, print_result
from vlatune.cli.options import SWEEP, GridFile, Json, NoReport, takes


@takes(*SWEEP, episodes=("COUNT", "Per task and cell. Default: the benchmark's."))
def grid(
    file: GridFile = None, no_report: NoReport = False, as_json: Json = False, **given: str | None
) -> None:
    """Sweep (s, N, solver) in closed loop. The same command resumes."""
    with command("Finished episodes are stored; the same command resumes.") as output:
        from vlatune.sweep.options import GridOptions

        GridOptions.gather(file, given)  # a typo is reported before torch loads

        from vlatune import api
        from vlatune.report.progress import episode_bar
        from vlatune.report.terminal import print_grid

        with episode_bar() as progress:
            result = api.grid(file, progress=progress, report=False if no_report else None, **given)
        print_result(result, as_json, print_grid, output)
