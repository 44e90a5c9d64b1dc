"""`vlatune check`."""

import json
from typing import Annotated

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


def check(
    model: Model = None,
    env: Env = None,
    tasks: Tasks = None,
    prompt: Prompt = None,
    camera: Camera = None,
    protocol: Protocol = None,
    assets: Assets = None,
    device: Device = None,
    dtype: Dtype = None,
    out: Annotated[Text, option("--out", "DIR", "For the picture. Default: reports/.")] = None,
    as_json: Json = False,
) -> None:
    """Try the checkpoint, the device and the simulator once, and say what was found."""
    given = {key: value for key, value in locals().items() if key != "as_json"}
    with command("Nothing was changed.") as output:
        from vlatune.sweep.options import GridOptions

        options = GridOptions.gather(None, given)

        from vlatune.sweep import preflight

        if as_json:
            print(json.dumps(dict(preflight.check(options))), file=output)
            return
        for topic, finding in preflight.check(options):
            print(f"{topic:<20}{finding}", file=output, flush=True)
        print("Every check passed.", file=output)
