"""`vlatune grid` and `vlatune tune`."""

from typing import Any

from vlatune.cli.console import command, print_result
from vlatune.cli.options import SWEEP, GridFile, Json, NoReport, Sim, takes


@takes(*SWEEP, episodes=("COUNT", "Per task and cell. Default: the benchmark's."))
def grid(
    file: GridFile = None,
    sim: Sim = False,
    no_report: NoReport = False,
    as_json: Json = False,
    **given: str | None,
) -> None:
    """Sweep (s, N, solver) in closed loop. The same command resumes."""
    _sweep("grid", file, sim, no_report, as_json, given)


@takes(
    *SWEEP,
    delay=(
        "STEPS",
        "Control steps that a chunk takes to come, or measured. Default: 0 where a call fits in "
        "one step, and otherwise measured, with --join wait.",
    ),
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
    **given: str | None,
) -> None:
    """Find the best setting with few episodes, and write a profile. The same command resumes."""
    _sweep("tune", file, sim, no_report, as_json, given)


def _sweep(
    name: str, file: str | None, sim: bool, no_report: bool, as_json: bool, given: dict[str, Any]
) -> None:
    given |= {"sim": sim or None, "report": False if no_report else None}
    with command("Finished episodes are stored; the same command resumes.") as output:
        from vlatune.sweep.options import GridOptions, TuneOptions

        # A typo is reported before torch loads.
        (GridOptions if name == "grid" else TuneOptions).gather(file, given)

        from vlatune import api
        from vlatune.report.progress import episode_bar
        from vlatune.report.terminal import print_grid, print_tune

        run, in_words = (api.grid, print_grid) if name == "grid" else (api.tune, print_tune)
        with episode_bar() as progress:
            result = run(file, progress=progress, **given)
        print_result(result, as_json, in_words, output)
