"""What a user asks of a grid, from a file, from options, or from both."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from vlatune.config import Distinct, Listed, Renames, Settings, Text, read_toml, shipped, whole
from vlatune.envs.options import EnvOptions
from vlatune.errors import choose, unknown
from vlatune.flow.noise import Noise
from vlatune.flow.solvers import MAX_N, SOLVERS
from vlatune.plugins import names_class

MAX_CELLS = 1000
MAX_WORKERS = 256
PATH_KEYS = ("assets", "checkout", "python")


Solver = Annotated[str, AfterValidator(lambda name: choose("solver", name, SOLVERS))]
NoiseName = Annotated[str, AfterValidator(lambda text: str(Noise.parse(text)))]


Tasks = Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], Listed] | None
Workers = Annotated[int, whole(1, MAX_WORKERS)] | None


class Axes(Settings):
    """Values for each knob of a `Setting`."""

    s: Annotated[tuple[Annotated[int, whole(1, 100_000)], ...], Listed, Distinct] | None = None
    N: Annotated[tuple[Annotated[int, whole(1, MAX_N)], ...], Listed, Distinct] | None = None
    solver: Annotated[tuple[Solver, ...], Listed, Distinct] | None = None
    noise: Annotated[tuple[NoiseName, ...], Listed, Distinct] | None = None


class GridOptions(Axes, EnvOptions):
    """The keys of a grid file. None leaves the choice to the model or the environment."""

    model: Text = "pusht"
    env: str | None = None
    tasks: Tasks = None
    episodes: Annotated[int, whole(1, 1_000_000)] | None = None
    seed: Annotated[int, whole(0, 2**32 - 1)] = 0
    prompt: str | None = Field(None, max_length=10_000)
    camera: Renames = Field(default_factory=dict)
    workers: Workers = None
    ray: str | None = None
    device: Annotated[str, BeforeValidator(str)] | None = None
    dtype: str | None = None
    out: Text | None = None

    @classmethod
    def gather(cls, file: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Self:
        """The options in `file`, each replaced by the one in `given` unless that is None."""
        values = {}
        if file is not None:
            path = _find(Path(file).expanduser())
            values = read_toml(path)
            cls.parse(values, path)
            for key in values.keys() & {"model", "env", *PATH_KEYS}:
                values[key] = _beside(path, values[key].strip())
        return cls.parse(values | {key: value for key, value in given.items() if value is not None})

    def env_options(self) -> dict[str, Any]:
        """Those for `find_env`, with paths that hold from any working folder."""
        given = self.model_dump(include=set(EnvOptions.model_fields), exclude_none=True)
        paths = {key: Path(given[key]).expanduser() for key in PATH_KEYS if key in given}
        return given | {key: str(path.absolute()) for key, path in paths.items() if path.exists()}


def _find(path: Path) -> Path:
    """The file itself, or else the shipped grid that `NAME` or `grids/NAME.toml` means."""
    if os.path.isfile(path) or str(path.parent) not in (".", "grids"):  # noqa: PTH113  never raises
        return path
    grids = shipped("grids")
    name = path.name.removesuffix(".toml")
    if name not in grids:
        raise unknown("grid", str(path), grids, "; or give the path of a TOML file")
    return grids[name]


def _beside(file: Path, name: str) -> str:
    """`name` as a path from the grid file's folder, where something of that name lies there."""
    target = name.rpartition(":")[0] if names_class(name) else name
    is_local = name not in shipped("backends") and os.path.exists(file.parent / target)  # noqa: PTH110
    return os.path.join(file.parent, name) if is_local else name  # noqa: PTH118  keeps "./"
