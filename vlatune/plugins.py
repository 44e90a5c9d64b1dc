"""Code from outside: users' classes (`file.py:Name` or `module:Name`) and optional packages."""

import hashlib
import importlib
import importlib.metadata
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from vlatune.errors import InputError, describe_error, unknown_name_error
from vlatune.imports import require_own_siblings, user_source_files

_importing: set[Path] = set()


def is_code_ref(text: str) -> bool:
    return re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d]\w*", text) is not None


def absolute_code_ref(name: str) -> str:
    """`file.py:Name` with its full path, and any other name as it is."""
    return str(Path(name).expanduser().absolute()) if ".py:" in name else name


def import_function(text: str) -> Any:
    where, name, module = _import_named(text)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise unknown_name_error(f"function in {where}:", name, functions)
    return functions[name]


def import_class(text: str, base: type) -> Any:
    """The subclass of `base` that `text` names."""
    where, name, module = _import_named(text)
    classes = {key: value for key, value in vars(module).items() if inspect.isclass(value)}
    if name not in classes:
        raise unknown_name_error(f"class in {where}:", name, classes)
    if not issubclass(classes[name], base):
        raise InputError(f"{text} must be a subclass of vlatune.{base.__name__}.")
    if inspect.isabstract(classes[name]):
        lacking = ", ".join(sorted(classes[name].__abstractmethods__))  # type: ignore[attr-defined]
        raise InputError(f"{text} must define {lacking}.")
    return classes[name]


def source_hash(cls: Any) -> str:
    """SHA-256 of the file that defines a class or function, and of own files that it imports."""
    names = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    file = Path(names.get("__file__") or "")
    files = user_source_files(file, names.get("__package__") or "") if file.is_file() else {}
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests) + getattr(cls, "__qualname__", "").encode()).hexdigest()


def installed_version(package: str) -> str:
    """The version of an optional package, or "none"."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def missing_extra_error(what: str, extra: str) -> InputError:
    """pip reads the extra from the installed vlatune, wherever that came from."""
    return InputError(f"{what}. Run: pip install 'vlatune[{extra}]'")


def require_package(package: str, purpose: str, extra: str) -> None:
    if installed_version(package) == "none":
        raise missing_extra_error(f"{purpose} needs {package}", extra)


def _import_named(text: str) -> tuple[str, str, ModuleType]:
    if not is_code_ref(text):
        raise InputError(f"Write {text!r} as file.py:name or module:name.")
    where, _, name = text.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not Path(where).expanduser().is_file():
        raise InputError(f"There is no file {where}. Check the path in {text!r}.")
    try:
        module = _import_file(Path(where).expanduser()) if is_file else _import_module(where)
    except InputError as error:
        raise InputError(f"{where}: {str(error).removeprefix(f'{where}: ')}") from None
    except Exception as error:
        raise InputError(f"Importing {where} failed with {describe_error(error)}") from error
    return where, name, module


def _import_module(name: str) -> ModuleType:
    _search_also(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    if path in _importing:
        raise InputError(
            'importing it calls vlatune on itself. Put that under `if __name__ == "__main__":`.'
        )
    _search_also(path.parent)  # for the modules beside it
    require_own_siblings(path)
    name = f"vlatune_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    _importing.add(path)
    try:  # from the source, never cached bytecode: that misses an edit within the same second
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        _importing.discard(path)
    return module


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
