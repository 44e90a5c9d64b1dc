"""`vlatune grid`."""

import json

from vlatune.cli.console import command
from vlatune.cli.options import SWEEP, GridFile, Json, takes


@takes(*SWEEP)
def grid(file: GridFile = None, as_json: Json = False, **given: str | None) -> None:
    """Sweep (s, N, solver) in closed loop. The same command resumes."""
    with command("Finished episodes are stored; the same command resumes.") as output:
        from vlatune.sweep.options import GridOptions

        options = GridOptions.gather(file, given)  # a typo is reported before torch loads

        from vlatune.report.progress import progress_bar
        from vlatune.report.terminal import print_grid
        from vlatune.sweep.grid import run_grid

        with progress_bar() as show:
            result = run_grid(
                options,
                progress=lambda now: show(now.fraction, f"{now.done:,}/{now.total:,} episodes"),
            )
        if as_json:
            print(json.dumps(result.to_dict()), file=output)
        else:
            print_grid(result, output)
