"""Each option's name and help, once. All arrive as text, and are checked as a file's keys are."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from vlatune.errors import DEBUG_VARIABLE

Command = TypeVar("Command", bound=Callable[..., None])
Help = tuple[str, str]  # what stands for the value, and a sentence or two

SHARED: dict[str, Help] = {
    "model": (
        "NAME",
        "A card, a checkpoint folder, a hub id, file.py:Name or a server. Default: pusht.",
    ),
    "device": ("NAME", "cpu, cuda, cuda:1 or mps."),
    "dtype": ("NAME", "fp32, bf16, or fp8 for a VLA's prefix. Default: bf16 for a VLA on a GPU."),
    "env": (
        "NAME",
        "pusht, libero:spatial, :object, :goal, :long, :90, :all, robotwin, franka-reach, franka "
        "or file.py:Name. Default: the card's.",
    ),
    "tasks": ("LIST", "Names or indices. Default: all."),
    "prompt": ("TEXT", "The instruction, if the environment has none."),
    "camera": ("LIST", "POLICY=ENV, for each camera whose names differ."),
    "action_kind": (
        "NAME",
        "position or delta, for a model that does not say: how the robot holds still in a delay.",
    ),
    "protocol": ("NAME", "LIBERO's: openpi, lerobot or groot. RoboTwin's: easy or hard."),
    "assets": ("DIR", "LIBERO's assets. Default: from the hub."),
    "checkout": ("DIR", "Your RoboTwin folder."),
    "python": ("FILE", "Your RoboTwin interpreter."),
    "robot": ("FILE", "The robot file, for franka and franka-reach."),
    "safety": ("ON", "off runs franka-reach without the safety layer."),
    "s": (
        "LIST",
        "Actions run from each chunk. Default: the model's, H/2, H, and H/5 if those are all long.",
    ),
    "N": ("LIST", "Solver steps. Default: 2 and the model's."),
    "solver": ("LIST", "euler, midpoint or heun. Default: euler."),
    "noise": ("LIST", "fresh, frozen or scaled:0.5. Default: fresh."),
    "delay": ("LIST", "Control steps that a chunk takes to come, or measured. Default: 0."),
    "join": ("LIST", "How chunks join: wait, splice, blend or rtc."),
    "K": ("LIST", "Candidate chunks to choose among. Default: 1."),
    "select": ("LIST", "first, medoid, closest or file.py:function. Default: medoid."),
    "correct": ("LIST", "file.py:function that changes the candidates, or none."),
    "phases": ("LIST", "Profiles whose phases to use, or none."),
    "seed": ("NUMBER", "Of the starts and the noise. Default: 0."),
    "workers": ("COUNT", "Simulator processes. Default: as the cores and memory allow."),
    "ray": ("ADDRESS", "Run on this Ray cluster: HOST:PORT, or auto."),
    "out": ("DIR", "The run's folder. Default: under reports/."),
}
MODEL = ("model", "device", "dtype")
ENV = (
    "env",
    "tasks",
    "prompt",
    "camera",
    "action_kind",
    "protocol",
    "assets",
    "checkout",
    "python",
    "robot",
    "safety",
)
KNOBS = ("s", "N", "solver", "noise", "delay", "join", "K", "select", "correct", "phases")
SWEEP = (*MODEL, *ENV, *KNOBS, "seed", "workers", "ray", "out")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
NoReport = Annotated[bool, typer.Option("--no-report", help="Do not write the report.")]
Sim = Annotated[bool, typer.Option("--sim", help="Rehearse a Franka in franky-sim, on loopback.")]
GridFile = Annotated[
    str | None,
    typer.Argument(
        help="A grid file, or the name of one that ships. Options override it.", show_default=False
    ),
]


def _turn_on_debugging(asked: bool) -> None:
    if asked:
        os.environ[DEBUG_VARIABLE] = "1"


Debug = Annotated[
    bool,
    typer.Option("--debug", callback=_turn_on_debugging, help="Show an error's traceback."),
]


def takes(*shared: str, **own: Help) -> Callable[[Command], Command]:
    """Give a command these options, and --debug.

    They reach its `**given` as text, or None if left out.
    """

    def add_options(command: Any) -> Any:
        *named, _ = inspect.signature(command).parameters.values()
        helps = {name: SHARED[name] for name in shared} | own
        added = [_parameter(name, *help) for name, help in helps.items()]
        named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in named]
        debug = inspect.Parameter(
            "debug", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Debug
        )
        parameters = [*added, *named, debug]

        @functools.wraps(command)
        def run(debug: bool = False, **given: Any) -> None:
            command(**given)

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return add_options


def drop_unset(given: dict[str, Any]) -> dict[str, Any]:
    """Without the options and flags that were left out."""
    return {key: value for key, value in given.items() if value is not None and value is not False}


def _parameter(name: str, metavar: str, help: str) -> inspect.Parameter:
    flag = f"--{name.replace('_', '-')}"
    option = typer.Option(flag, metavar=metavar, help=help, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option]
    )
