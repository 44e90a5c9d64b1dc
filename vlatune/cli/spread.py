"""`vlatune spread`."""

from vlatune.cli.console import command, print_result
from vlatune.cli.options import ENV, MODEL, Json, takes


@takes(
    *MODEL,
    *ENV,
    "solver",
    "seed",
    "workers",
    N=("LIST", "Solver steps. Default: 1, 2 and the model's."),
    s=("NUMBER", "The actions that the corridor and the error cover. Default: the model's."),
    data=("PATH", "An .npz, a recording, or a LeRobot folder or hub id, in place of rollouts."),
    samples=("K", "For each observation. Default: 32, or 8 for a VLA."),
    observations=("M", "Default: 128, or 32 for a VLA."),
    out=("DIR", "For the picture and the figures. Default: under reports/."),
)
def spread(as_json: Json = False, **given: str | None) -> None:
    """Show how each (N, solver) scatters its chunks, on the same observations and noise."""
    with command("Nothing was saved.") as output:
        from vlatune.sweep.options import SpreadOptions

        SpreadOptions.gather(None, given)  # a typo is reported before torch loads

        from vlatune import api
        from vlatune.report.progress import counting_bar
        from vlatune.report.terminal import print_spread

        with counting_bar("observations") as progress:
            result = api.spread(progress=progress, **given)
        print_result(result, as_json, print_spread, output)
