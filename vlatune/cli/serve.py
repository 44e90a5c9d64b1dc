"""`vlatune serve`."""

import json
from typing import Annotated, Any

import typer

from vlatune.cli.console import command
from vlatune.cli.options import MODEL, Json, Sim, drop_unset, takes

CUT_HELP = "Send stock clients only the first s actions of each chunk. The default with --profile."
NO_CUT_HELP = "Send stock clients the whole chunk, even with --profile. They must run only s of it."
NO_AUTH_HELP = "Listen beyond loopback with no API key."
SHADOW_HELP = "With --robot: read the arm and the cameras, move nothing, and say what it would do."


@takes(
    *MODEL,
    "action_kind",
    profile=("FILE", "What `vlatune tune` wrote. It takes the place of the knobs below."),
    env=("NAME", "Take the rate and the kind of action from this environment."),
    s=("NUMBER", "Actions run from each chunk. Default: the model's."),
    N=("NUMBER", "Solver steps. Default: the model's."),
    solver=("NAME", "euler, midpoint or heun."),
    noise=("NAME", "fresh, frozen or scaled:0.5."),
    delay=("STEPS", "Control steps from an observation to its chunk. Default: 0."),
    join=("NAME", "wait, splice, blend or rtc."),
    K=("COUNT", "Candidate chunks. Default: 1."),
    select=("NAME", "first, medoid, closest or file.py:function."),
    correct=("NAME", "file.py:function that changes the candidates."),
    rate=("HZ", "The client's control rate. Default: the profile's or the card's."),
    prompt=("TEXT", "The instruction, for requests that have none."),
    camera=("LIST", "POLICY=CLIENT, for each camera whose names differ. Default: the profile's."),
    host=("ADDRESS", "Default: 127.0.0.1. Any but loopback needs an API key."),
    port=("NUMBER", "For openpi's protocol, /healthz and /metrics. Default: 8000."),
    groot_port=("NUMBER", "For GR00T's protocol. Default: 5555, if it is free."),
    api_key=("KEY", "Default: $VLATUNE_API_KEY, which keeps it out of the process list."),
    record=("DIR", "Keep observations and chunks there, for `vlatune spread --data`."),
    robot=("FILE", "Drive the Franka that this robot file describes, and open no port."),
    trace=("FILE", "With --robot: add a line of JSON to it for each command."),
)
def serve(
    cut: Annotated[bool, typer.Option("--cut", help=CUT_HELP)] = False,
    no_cut: Annotated[bool, typer.Option("--no-cut", help=NO_CUT_HELP)] = False,
    no_auth: Annotated[bool, typer.Option("--no-auth", help=NO_AUTH_HELP)] = False,
    sim: Sim = False,
    shadow: Annotated[bool, typer.Option("--shadow", help=SHADOW_HELP)] = False,
    as_json: Json = False,
    **given: str | None,
) -> None:
    """Serve a policy to openpi's and GR00T's clients and to vlatune.Client, or drive a Franka."""
    with command("The arm is at rest." if given["robot"] else "The server has stopped.") as output:
        from vlatune.serve.options import ServeOptions

        flags = {"cut": cut, "no_cut": no_cut, "no_auth": no_auth, "sim": sim, "shadow": shadow}
        options = ServeOptions.parse(drop_unset(given | flags))
        if options.robot:
            from vlatune.serve.robot import drive

            episodes = drive(options)
            if as_json:
                print(json.dumps({"episodes": episodes}), file=output)
            return

        from vlatune.report.progress import status_line
        from vlatune.serve import server

        def ready(facts: dict[str, Any]) -> None:
            if as_json:
                print(json.dumps(facts), file=output, flush=True)

        with status_line() as show:
            server.serve(options, ready, show)
