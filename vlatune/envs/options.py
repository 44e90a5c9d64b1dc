"""The options that only some benchmarks take."""

from typing import Annotated

from pydantic import AfterValidator

from vlatune.config import Settings, Text
from vlatune.errors import choose


class EnvOptions(Settings):
    protocol: str | None = None
    assets: Text | None = None
    checkout: Text | None = None
    python: Text | None = None
    robot: Text | None = None
    safety: (
        Annotated[str, AfterValidator(lambda on: choose("safety", on, ["on", "off"]))] | None
    ) = None
    sim: bool | None = None
