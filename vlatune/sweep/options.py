"""What a user asks of a grid, from a file, from options, or from both."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field

from vlatune.config import (
    Distinct,
    Listed,
    Renames,
    Settings,
    Text,
    beside,
    read_toml,
    shipped,
    whole,
)
from vlatune.control import knobs
from vlatune.envs.options import EnvOptions
from vlatune.errors import unknown

MAX_CELLS = 1000
MAX_WORKERS = 256
PATH_KEYS = ("assets", "checkout", "python", "robot")

Tasks = Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], Listed] | None
Workers = Annotated[int, whole(1, MAX_WORKERS)] | None


class Axes(Settings):
    """Values for each knob of a `Setting`."""

    s: Annotated[tuple[knobs.Horizon, ...], Listed, Distinct] | None = None
    N: Annotated[tuple[knobs.Steps, ...], Listed, Distinct] | None = None
    solver: Annotated[tuple[knobs.SolverName, ...], Listed, Distinct] | None = None
    noise: Annotated[tuple[knobs.NoiseName, ...], Listed, Distinct] | None = None
    delay: Annotated[tuple[knobs.Delay, ...], Listed, Distinct] | None = None
    join: Annotated[tuple[knobs.JoinName, ...], Listed, Distinct] | None = None
    K: Annotated[tuple[knobs.Candidates, ...], Listed, Distinct] | None = None
    select: Annotated[tuple[knobs.Selector, ...], Listed, Distinct] | None = None
    correct: Annotated[tuple[str, ...], Listed, Distinct] | None = None  # functions, or "none"
    phases: Annotated[tuple[Text, ...], Listed, Distinct] | None = None  # profiles, or "none"


class RunOptions(EnvOptions):
    """A policy and where it acts. None leaves the choice to the model or the environment."""

    model: Text = "pusht"
    env: str | None = None
    tasks: Tasks = None
    seed: Annotated[int, whole(0, 2**32 - 1)] = 0
    prompt: str | None = Field(None, max_length=10_000)
    camera: Renames = Field(default_factory=dict)
    workers: Workers = None
    device: Annotated[str, BeforeValidator(str)] | None = None
    dtype: str | None = None
    out: Text | None = None

    @classmethod
    def gather(cls, file: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Self:
        """The options in `file`, each replaced by the one in `given` unless that is None."""
        values = {}
        if file is not None:
            path = _find(Path(file).expanduser())
            values = cls.parse(read_toml(path), path).model_dump(exclude_unset=True)
            for key in values.keys() & {"model", "env", "data", *PATH_KEYS}:
                values[key] = beside(path, values[key].strip())
            for key in values.keys() & {"select", "correct", "phases"}:
                values[key] = [beside(path, name.strip()) for name in values[key]]
        return cls.parse(values | {key: value for key, value in given.items() if value is not None})

    def env_options(self) -> dict[str, Any]:
        """Those for `find_env`, with paths that hold from any working folder."""
        given = self.model_dump(include=set(EnvOptions.model_fields), exclude_none=True)
        paths = {key: Path(given[key]).expanduser() for key in PATH_KEYS if key in given}
        return given | {key: str(path.absolute()) for key, path in paths.items() if path.exists()}


class GridOptions(Axes, RunOptions):
    """The keys of a grid file."""

    COMMAND: ClassVar[str] = "grid"

    episodes: Annotated[int, whole(1, 1_000_000)] | None = None
    ray: str | None = None
    report: bool = True


class TuneOptions(GridOptions):
    COMMAND: ClassVar[str] = "tune"

    budget: Annotated[int, whole(1, 2_000_000)] = 2000  # episodes, the confirmation's included
    max_ms_per_step: float | None = Field(None, gt=0)
    margin: float = Field(2.0, ge=0, le=50)  # in percentage points


class SpreadOptions(RunOptions):
    N: Annotated[tuple[knobs.Steps, ...], Listed, Distinct] | None = None
    solver: Annotated[tuple[knobs.SolverName, ...], Listed, Distinct] | None = None
    s: knobs.Horizon | None = None
    data: Text | None = None
    samples: Annotated[int, whole(2, 1024)] | None = None
    observations: Annotated[int, whole(1, 10_000)] | None = None


def _find(path: Path) -> Path:
    """The file itself, or else the shipped grid that `NAME` or `grids/NAME.toml` means."""
    if os.path.isfile(path) or str(path.parent) not in (".", "grids"):  # noqa: PTH113  never raises
        return path
    grids = shipped("grids")
    name = path.name.removesuffix(".toml")
    if name not in grids:
        raise unknown("grid", str(path), grids, "; or give the path of a TOML file")
    return grids[name]
