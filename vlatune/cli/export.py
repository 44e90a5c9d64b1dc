"""`vlatune export`."""

import json
import shlex
from pathlib import Path

from vlatune.cli.console import command
from vlatune.cli.options import Json, drop_unset, takes


@takes(
    "model",
    env=("NAME", "For a card that has a checkpoint for each environment."),
    out=("DIR", "A new or empty folder. Required."),
)
def export(as_json: Json = False, **given: str | None) -> None:
    """Write a policy as ONNX graphs, and check them against it."""
    with command("Nothing is kept.") as output:
        from vlatune.config import StrictModel

        class Options(StrictModel):
            model: str = "pusht"
            env: str | None = None
            out: str

        options = Options.parse(drop_unset(given))

        from vlatune.commands.export import export
        from vlatune.envs.registry import canonical_name

        env = options.env and canonical_name(options.env)
        found = export(options.model, Path(options.out).expanduser(), env)
        words = (
            f"It agrees with torch within {found['largest_difference']:.1e}, and takes "
            f"{found['bytes'] / 1e6:,.1f} MB. To use it: --model {shlex.quote(found['model'])}"
        )
        print(json.dumps(found) if as_json else words, file=output)
