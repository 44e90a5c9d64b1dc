"""Settings that users write, in a TOML file or as options, checked against a pydantic model."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)

from vlatune.errors import InputError, match_choice, unknown_name_error
from vlatune.plugins import is_code_ref

MAX_FILE_BYTES = 1_000_000
MAX_LIST_LENGTH = 1000


class StrictModel(BaseModel):
    """A frozen group of settings that refuses keys it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_or_blank_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise unknown_name_error("key", key, cls.model_fields)
            if key != "prompt" and isinstance(values[key], str) and not values[key].strip():
                raise InputError(f"{key} is empty. Give it a value, or leave it out.")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: Path | None = None) -> Self:
        """Check `values`, naming the `source` file, the key and the cause of the first fault."""
        place = f"{source}: " if source else ""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(part for part in fault["loc"] if isinstance(part, str))
            if fault["type"] == "missing":
                cause = f"The key {key!r} is missing. Add it." if source else f"Give --{key}."
            elif fault["type"] == "value_error":
                cause = f"{key}: {fault['ctx']['error']}" if key else str(fault["ctx"]["error"])
            else:
                cause = f"{key} = {fault['input']!r:.80}: {fault['msg']}."
            raise InputError(place + cause) from None


def int_range(low: int, high: int) -> BeforeValidator:
    """For a whole number, typed or written as text. pydantic alone would take `true` for 1."""

    def check(value: Any) -> int:
        if isinstance(value, str) and value.strip().removeprefix("-").isdecimal():
            value = int(value.strip()[:30])
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise ValueError(f"{value!r:.40} is not a whole number.")
        if not low <= int(value) <= high:
            raise ValueError(f"{value} is outside the limits. Choose from {low} to {high:,}.")
        return int(value)

    return BeforeValidator(check)


def one_of(kind: str, choices: Iterable[str]) -> AfterValidator:
    """In any letter case."""
    return AfterValidator(lambda name: match_choice(kind, name, choices))


def path_to_str(name: Any) -> Any:
    """Text as it is, and a path as text that no shipped name can be mistaken for."""
    if not isinstance(name, os.PathLike):
        return name
    return os.fspath(name) if os.sep in os.fspath(name) else f".{os.sep}{os.fspath(name)}"


def _listed(value: Any) -> list[Any]:
    """One value, several, or a comma list, as a list."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    values = list(value) if isinstance(value, Iterable) else [value]
    if not 1 <= len(values) <= MAX_LIST_LENGTH:
        raise ValueError(
            f"give from 1 to the limit of {MAX_LIST_LENGTH:,} values, not {len(values):,}."
        )
    return values


def _pairs(value: Any) -> Any:
    """A table, or text such as `top=image,hand=wrist_image`."""
    if not isinstance(value, str):
        return value
    pairs = [[name.strip() for name in part.split("=")] for part in _listed(value)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"write {value!r} as POLICY=ENV, with commas between cameras.")
    return dict(pairs)


CommaList = BeforeValidator(_listed)
Deduplicated = AfterValidator(lambda values: tuple(dict.fromkeys(values)))
CameraMapping = Annotated[dict[str, str], BeforeValidator(_pairs)]
PathText = Annotated[str, BeforeValidator(path_to_str)]


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of 1 MB for a TOML file.")
        text = path.read_text(encoding="utf-8-sig")
        values = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text[-80:]
        raise InputError(f"{path} is not valid TOML: {error}, in {line!a:.100}.") from None
    if not values:
        raise InputError(f"{path} has no keys in it. Check that it was saved.")
    return values


def resolve_model_ref(file: Path, name: str) -> str:
    """A model's name as a path from the file's folder, where it means something that lies there."""
    if is_code_ref(name):
        return resolve_code_ref(file, name)
    return name if name in shipped_files("backends") else resolve_relative_path(file, name)


def resolve_code_ref(file: Path, name: str) -> str:
    """Likewise for an environment or a function. Only `file.py:Name` is ever a path."""
    source, _, member = name.rpartition(":")
    return f"{resolve_relative_path(file, source)}:{member}" if source.endswith(".py") else name


def resolve_relative_path(
    file: Path, name: str, exists: Callable[[str], bool] = os.path.exists
) -> str:
    """Likewise for a name that can only be a path."""
    path = os.path.join(file.parent, name)  # noqa: PTH118  keeps "./"
    return path if exists(path) else name


def cache_folder() -> Path:
    """For what is slow to compute and safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vlatune"


def shipped_files(folder: str) -> dict[str, Path]:
    """The TOML files that come with vlatune in `backends`, `grids` or `robots`, by name."""
    package = Path(__file__).parent
    root = package / "shipped" if (package / "shipped").is_dir() else package.parent  # a checkout
    return {path.stem: path for path in sorted((root / folder).glob("*.toml"))}
