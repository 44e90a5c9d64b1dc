"""`vlatune train`."""

import json
import shlex
from typing import Annotated

from vlatune.cli.console import command
from vlatune.cli.options import Json, Text, option

ENV_HELP = "The environment that the data came from. pusht adds that task's geometry."


def train(
    data: Annotated[str, option("--data", "PATH", "An .npz, or a LeRobot folder or hub id.")],
    out: Annotated[str, option("--out", "DIR", "A folder for the policy.")],
    family: Annotated[Text, option("--family", "NAME", "The kind of policy: flow.")] = None,
    env: Annotated[Text, option("--env", "NAME", ENV_HELP)] = None,
    camera: Annotated[
        Text, option("--camera", "LIST", "The cameras to learn from, or none. Default: all.")
    ] = None,
    horizon: Annotated[Text, option("--horizon", "H", "Actions in a chunk. Default: 24.")] = None,
    steps: Annotated[Text, option("--steps", "COUNT", "Training steps. Default: 20000.")] = None,
    seed: Annotated[Text, option("--seed", "NUMBER", "Default: 0.")] = None,
    as_json: Json = False,
) -> None:
    """Train a small policy on demonstrations."""
    given = {
        key: value for key, value in locals().items() if key != "as_json" and value is not None
    }
    with command("Nothing was saved.") as output:
        from vlatune.train.options import TrainOptions

        options = TrainOptions.parse(given)

        from vlatune.report.progress import progress_bar
        from vlatune.train import run

        with progress_bar() as show:
            summary = run.train(
                options,
                lambda done, loss: show(done / options.steps, f"step {done:,}, loss {loss:.3f}"),
            )
        if as_json:
            print(json.dumps(summary), file=output)
        else:
            sweep = f"vlatune grid --model {shlex.quote(summary['model'])}"
            print(f"Final loss {summary['loss']:.3f}. To sweep it: {sweep}", file=output)
