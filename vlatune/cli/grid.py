"""`vlatune grid`."""

import json
from typing import Annotated

import typer

from vlatune.cli.console import command
from vlatune.cli.options import (
    Assets,
    Camera,
    Device,
    Dtype,
    Env,
    Json,
    Model,
    Prompt,
    Protocol,
    Tasks,
    Text,
    option,
)

FILE_HELP = "A grid file, or the name of one that ships. Options override it."
NOISE_HELP = "fresh, frozen or scaled:0.5. Default: fresh."


def grid(
    file: Annotated[Text, typer.Argument(help=FILE_HELP, show_default=False)] = None,
    model: Model = None,
    env: Env = None,
    tasks: Tasks = None,
    s: Annotated[
        Text, option("--s", "LIST", "Actions run from each chunk. Default: the model's, H/2, H.")
    ] = None,
    N: Annotated[Text, option("--N", "LIST", "Solver steps. Default: 2 and the model's.")] = None,
    solver: Annotated[
        Text, option("--solver", "LIST", "euler, midpoint or heun. Default: euler.")
    ] = None,
    noise: Annotated[Text, option("--noise", "LIST", NOISE_HELP)] = None,
    episodes: Annotated[
        Text, option("--episodes", "COUNT", "Per task and cell. Default: the benchmark's.")
    ] = None,
    seed: Annotated[
        Text, option("--seed", "NUMBER", "Of the starts and the noise. Default: 0.")
    ] = None,
    prompt: Prompt = None,
    camera: Camera = None,
    protocol: Protocol = None,
    assets: Assets = None,
    workers: Annotated[
        Text, option("--workers", "COUNT", "Simulator processes. Default: one a core.")
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    out: Annotated[
        Text, option("--out", "DIR", "The run's folder. Default: under reports/.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Sweep (s, N, solver) in closed loop. The same command resumes."""
    given = {key: value for key, value in locals().items() if key not in ("file", "as_json")}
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
