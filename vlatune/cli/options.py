"""Options that several commands take. All arrive as text, and are checked as a file's keys are."""

from typing import Annotated, Any

import typer

Text = str | None


def option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


MODEL_HELP = "A card, a checkpoint folder, a hub id or file.py:Name. Default: pusht."
Model = Annotated[Text, option("--model", "NAME", MODEL_HELP)]
ENV_HELP = (
    "pusht, libero:spatial, :object, :goal, :long, :90, :all or file.py:Name. Default: the card's."
)
Env = Annotated[Text, option("--env", "NAME", ENV_HELP)]
Camera = Annotated[
    Text, option("--camera", "LIST", "POLICY=ENV, for each camera whose names differ.")
]
Protocol = Annotated[Text, option("--protocol", "NAME", "LIBERO's: openpi, lerobot or groot.")]
Assets = Annotated[Text, option("--assets", "DIR", "LIBERO's assets. Default: from the hub.")]
Tasks = Annotated[Text, option("--tasks", "LIST", "Names or indices. Default: all.")]
Prompt = Annotated[
    Text, option("--prompt", "TEXT", "The instruction, if the environment has none.")
]
Device = Annotated[Text, option("--device", "NAME", "cpu, cuda, cuda:1 or mps.")]
Dtype = Annotated[
    Text, option("--dtype", "NAME", "fp32 or bf16. Default: bf16 for a VLA on a GPU.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
