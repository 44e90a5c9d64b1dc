"""`vlatune train`."""

import json
import shlex

from vlatune.cli.console import command
from vlatune.cli.options import Json, drop_unset, takes


@takes(
    data=("PATH", "An .npz, or a LeRobot folder or hub id. Required."),
    out=("DIR", "A folder for the policy. Required."),
    family=("NAME", "flow, mse, diffusion, meanflow, sfp or sfpj. Default: flow."),
    env=("NAME", "The environment that the data came from. pusht adds that task's geometry."),
    camera=("LIST", "The cameras to learn from, or none. Default: all."),
    horizon=("H", "Actions in a chunk. Default: 24."),
    width=("COUNT", "Units in each layer. Default: 256."),
    steps=("COUNT", "Training steps. Default: 20000."),
    seed=("NUMBER", "Default: 0."),
)
def train(as_json: Json = False, **given: str | None) -> None:
    """Train a small policy on demonstrations. The same command resumes."""
    with command("The same command resumes.") as output:
        from vlatune.train.options import TrainOptions

        options = TrainOptions.parse(drop_unset(given))

        from vlatune.report.progress import progress_bar
        from vlatune.train import run

        with progress_bar() as show:
            summary = run.train(
                options,
                lambda done, loss, share: show(share, f"step {done:,}, loss {loss:.3f}"),
            )
        if as_json:
            print(json.dumps(summary), file=output)
        else:
            sweep = f"vlatune grid --model {shlex.quote(summary['model'])}"
            sweep += " --env NAME" * (options.env is None)
            print(f"Final loss {summary['loss']:.3f}. To sweep it: {sweep}", file=output)
