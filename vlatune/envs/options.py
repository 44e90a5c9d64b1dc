"""The options that only some benchmarks take."""

from typing import Annotated

from vlatune.config import PathText, StrictModel, one_of


class EnvOptions(StrictModel):
    protocol: str | None = None
    assets: PathText | None = None
    checkout: PathText | None = None
    python: PathText | None = None
    robot: PathText | None = None
    safety: Annotated[str, one_of("safety", ["on", "off"])] | None = None
    sim: bool | None = None
