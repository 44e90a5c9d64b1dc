"""What a user asks of a grid, from a file, from options, or from both."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from vlatune.actions import ActionKind
from vlatune.addresses import without_secrets
from vlatune.config import (
    CameraMapping,
    CommaList,
    Deduplicated,
    PathText,
    StrictModel,
    int_range,
    read_toml,
    resolve_code_ref,
    resolve_model_ref,
    resolve_relative_path,
    shipped_files,
)
from vlatune.control import knobs
from vlatune.envs.options import EnvOptions
from vlatune.errors import unknown_name_error
from vlatune.workers.pool import MAX_WORKERS

MAX_CELLS = 1000
# What must lie at a name for it to be taken as a path, by key.
PATH_KEYS = {
    "assets": os.path.isdir,
    "checkout": os.path.isdir,
    "python": os.path.isfile,
    "robot": os.path.isfile,
}

Tasks = Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], CommaList] | None
Workers = Annotated[int, int_range(1, MAX_WORKERS)] | None


class Axes(StrictModel):
    """Values for each knob of a `Setting`."""

    s: Annotated[tuple[knobs.Horizon, ...], CommaList, Deduplicated] | None = None
    N: Annotated[tuple[knobs.Steps, ...], CommaList, Deduplicated] | None = None
    solver: Annotated[tuple[knobs.SolverName, ...], CommaList, Deduplicated] | None = None
    noise: Annotated[tuple[knobs.NoiseName, ...], CommaList, Deduplicated] | None = None
    delay: Annotated[tuple[knobs.Delay, ...], CommaList, Deduplicated] | None = None
    join: Annotated[tuple[knobs.JoinName, ...], CommaList, Deduplicated] | None = None
    K: Annotated[tuple[knobs.Candidates, ...], CommaList, Deduplicated] | None = None
    select: Annotated[tuple[knobs.Selector, ...], CommaList, Deduplicated] | None = None
    correct: Annotated[tuple[str, ...], CommaList, Deduplicated] | None = (
        None  # functions, or "none"
    )
    phases: Annotated[tuple[PathText, ...], CommaList, Deduplicated] | None = (
        None  # profiles, or "none"
    )


class RunOptions(EnvOptions):
    """A policy and where it acts. None leaves the choice to the model or the environment."""

    model: PathText = "pusht"
    env: str | None = None
    tasks: Tasks = None
    seed: Annotated[int, int_range(0, 2**32 - 1)] = 0
    prompt: str | None = Field(None, max_length=10_000)
    camera: CameraMapping = Field(default_factory=dict)
    action_kind: ActionKind | None = None
    workers: Workers = None
    device: Annotated[str, BeforeValidator(str)] | None = None
    dtype: str | None = None
    out: PathText | None = None
    _model_with_secrets: str | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _set_secrets_aside(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """`model` is logged, stored and made into names, so it never holds a password."""
        model = values.get("model") if isinstance(values, Mapping) else None
        if not isinstance(model, str):
            return validate(values)
        options = validate({**values, "model": without_secrets(model)})
        options._model_with_secrets = model
        return options

    @property
    def server_address(self) -> str:
        """`model` as it was given, to connect with and for nothing else."""
        return self._model_with_secrets or self.model

    @classmethod
    def gather(cls, file: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Self:
        """The options in `file`, each replaced by the one in `given` unless that is None."""
        values = {}
        if file is not None:
            path = _find(Path(file).expanduser())
            written = cls.parse(read_toml(path), path)
            values = _with_paths_from(path, written.model_dump(exclude_unset=True))
            if written.server_address != written.model:
                values["model"] = written.server_address
        return cls.parse(values | {key: value for key, value in given.items() if value is not None})

    def env_options(self) -> dict[str, Any]:
        """Those for `find_env`, with paths that hold from any working folder."""
        given = self.model_dump(include=set(EnvOptions.model_fields), exclude_none=True)
        for key in given.keys() & PATH_KEYS.keys():
            path = Path(given[key]).expanduser()
            if PATH_KEYS[key](path) and not _is_shipped_robot(key, given[key]):
                given[key] = str(path.absolute())
        return given


class GridOptions(Axes, RunOptions):
    """The keys of a grid file."""

    COMMAND: ClassVar[str] = "grid"

    episodes: Annotated[int, int_range(1, 1_000_000)] | None = None
    ray: str | None = None
    report: bool = True


class TuneOptions(GridOptions):
    COMMAND: ClassVar[str] = "tune"

    budget: Annotated[int, int_range(1, 2_000_000)] = 2000  # episodes, the confirmation's included
    max_ms_per_step: float | None = Field(None, gt=0)
    margin: float = Field(2.0, ge=0, le=50)  # in percentage points


class SpreadOptions(RunOptions):
    N: Annotated[tuple[knobs.Steps, ...], CommaList, Deduplicated] | None = None
    solver: Annotated[tuple[knobs.SolverName, ...], CommaList, Deduplicated] | None = None
    s: knobs.Horizon | None = None
    data: PathText | None = None
    samples: Annotated[int, int_range(2, 1024)] | None = None
    observations: Annotated[int, int_range(1, 10_000)] | None = None


def _with_paths_from(file: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Paths are looked for beside the file. A built-in name never means what lies there."""
    for key, value in values.items():
        if key == "model":
            values[key] = resolve_model_ref(file, value.strip())
        elif key == "env":
            values[key] = resolve_code_ref(file, value.strip())
        elif key == "data":
            values[key] = resolve_relative_path(file, value.strip())
        elif key in PATH_KEYS and not _is_shipped_robot(key, value.strip()):
            values[key] = resolve_relative_path(file, value.strip(), PATH_KEYS[key])
        elif key in ("select", "correct"):
            values[key] = [resolve_code_ref(file, name.strip()) for name in value]
        elif key == "phases":
            values[key] = [
                resolve_relative_path(file, name.strip(), os.path.isfile) for name in value
            ]
    return values


def _is_shipped_robot(key: str, name: str) -> bool:
    return key == "robot" and name in shipped_files("robots")


def _find(path: Path) -> Path:
    """The file itself, or else the shipped grid that `NAME` or `grids/NAME.toml` means."""
    if os.path.isfile(path) or str(path.parent) not in (".", "grids"):  # noqa: PTH113  never raises
        return path
    grids = shipped_files("grids")
    name = path.name.removesuffix(".toml")
    if name not in grids:
        raise unknown_name_error("grid", str(path), grids, "; or give the path of a TOML file")
    return grids[name]
