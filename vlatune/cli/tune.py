"""`vlatune tune`."""

from typing import Any

from vlatune.cli.console import command, print_result
from vlatune.cli.options import SWEEP, GridFile, Json, NoReport, Sim, takes


@takes(
    *SWEEP,
    budget=("COUNT", "Episodes in all, the confirmation's included. Default: 2000."),
    max_ms_per_step=("MS", "Leave out cells whose amortized latency is higher."),
    margin=("PP", "Prefer the cheaper of two cells this close, in percentage points. Default: 2."),
    episodes=("COUNT", "Taken, as by grid, and not used: --budget decides."),
)
def tune(
    file: GridFile = None,
    sim: Sim = False,
    no_report: NoReport = False,
    as_json: Json = False,
    **given: Any,
) -> None:
    """Find the best setting with few episodes, and write a profile. The same command resumes."""
    given |= {"sim": sim or None, "report": False if no_report else None}
    with command("Finished episodes are stored; the same command resumes.") as output:
        from vlatune.sweep.options import TuneOptions

        TuneOptions.gather(file, given)  # a typo is reported before torch loads

        from vlatune import api
        from vlatune.report.progress import episode_bar
        from vlatune.report.terminal import print_tune

        with episode_bar() as progress:
            result = api.tune(file, progress=progress, **given)
        print_result(result, as_json, print_tune, output)
