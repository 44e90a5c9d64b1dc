"""The options that only some benchmarks take."""

from typing import Annotated

from vlatune.config import Settings, Text, one_of


class EnvOptions(Settings):
    protocol: str | None = None
    assets: Text | None = None
    checkout: Text | None = None
    python: Text | None = None
    robot: Text | None = None
    safety: Annotated[str, one_of("safety", ["on", "off"])] | None = None
    sim: bool | None = None
