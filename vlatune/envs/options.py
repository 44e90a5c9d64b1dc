"""The options that only some benchmarks take."""

from vlatune.config import Settings, Text


class EnvOptions(Settings):
    protocol: str | None = None
    assets: Text | None = None
    checkout: Text | None = None
    python: Text | None = None
