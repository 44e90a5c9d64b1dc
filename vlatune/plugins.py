"""Users' own classes, named as `file.py:Name` or `module:Name`."""

import hashlib
import importlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from vlatune.errors import InputError, describe, unknown


def names_class(text: str) -> bool:
    return re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d]\w*", text) is not None


def import_class(text: str, base: type) -> Any:
    """The subclass of `base` that `text` names."""
    where, _, name = text.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not Path(where).expanduser().is_file():
        raise InputError(f"There is no file {where}. Check the path in {text!r}.")
    try:
        module = _import_file(Path(where).expanduser()) if is_file else _import_module(where)
    except Exception as error:
        raise InputError(f"Importing {where} failed with {describe(error)}") from error
    classes = {key: value for key, value in vars(module).items() if inspect.isclass(value)}
    if name not in classes:
        raise unknown(f"class in {where}:", name, classes)
    if not issubclass(classes[name], base):
        raise InputError(f"{text} must be a subclass of vlatune.{base.__name__}.")
    if inspect.isabstract(classes[name]):
        lacking = ", ".join(sorted(classes[name].__abstractmethods__))  # type: ignore[attr-defined]
        raise InputError(f"{text} must define {lacking}.")
    return classes[name]


def source_hash(cls: type) -> str:
    """SHA-256 of the file that defines `cls`; of its name where there is none, as in a notebook."""
    file = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
    source = file.read_bytes() if file.is_file() else b""
    return hashlib.sha256(source + cls.__qualname__.encode()).hexdigest()


def _import_module(name: str) -> ModuleType:
    _search_also(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    _search_also(path.parent)  # for the modules beside it
    name = f"vlatune_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    # From the source, never cached bytecode: that misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
