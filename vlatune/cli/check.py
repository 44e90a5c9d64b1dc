"""`vlatune check`."""

import json

from vlatune.cli.console import command
from vlatune.cli.options import ENV, MODEL, Json, Sim, takes


@takes(*MODEL, *ENV, out=("DIR", "For the picture. Default: reports/."))
def check(sim: Sim = False, as_json: Json = False, **given: str | None) -> None:
    """Try the checkpoint, the device and the simulator or robot once, and say what was found."""
    with command("Nothing was changed.") as output:
        from vlatune.sweep.options import RunOptions

        options = RunOptions.gather(None, given | {"sim": sim or None})

        from vlatune.commands import check

        if as_json:
            print(json.dumps(dict(check.check(options))), file=output)
            return
        for topic, finding in check.check(options):
            print(f"{topic:<20}{finding}", file=output, flush=True)
        print("Every check passed.", file=output)
