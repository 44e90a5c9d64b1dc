"""Which of the user's own files a file imports, found without running any of them."""

import ast
import importlib.util
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from vlatune.errors import InputError, is_user_file


def user_source_files(first: Path, package: str = "") -> dict[Path, set[str]]:
    """`first` and the user's files that it leads to, each with the modules that it names."""
    found: dict[Path, set[str]] = {}
    pending = [(first.resolve(), package)]
    while pending:
        file, package = pending.pop()
        if file not in found:
            found[file] = set(_imported(file, package)) if file.suffix == ".py" else set()
            pending += [place for name in found[file] for place in _files_along(name)]
    return found


def require_own_siblings(script: Path) -> None:
    """One process has one module of a name, so a file must not get another's in silence."""
    names = {
        name.partition(".")[0] for named in user_source_files(script).values() for name in named
    }
    for name in sorted(names - {"vlatune"}):
        specs = PathFinder.find_spec(name, [str(script.parent)]), _top_level(name)
        beside, used = (spec and spec.origin and Path(spec.origin).resolve() for spec in specs)
        if beside and used and beside != used:
            raise InputError(
                f"it imports {name}, which here means {used} and not {beside}. Rename one of them."
            )


def _imported(file: Path, package: str) -> Iterator[str]:
    """Absolute names. What follows `from … import` may be a module too."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # importing it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package.rsplit(".", node.level - 1)[:1] if node.level else []
            base = [part for part in (*parents, node.module) if part]
            yield from (".".join([*base, alias.name]) for alias in node.names)


def _files_along(name: str) -> Iterator[tuple[Path, str]]:
    """Each of the user's files on the way to a dotted name, and the package that it is in."""
    parts = name.split(".")
    spec = _top_level(parts[0])
    for solver_config, below in enumerate([*parts[1:], None], start=1):
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or ())
        if spec.origin and Path(spec.origin).is_file():
            if not is_user_file(spec.origin):
                return
            yield Path(spec.origin).resolve(), ".".join(parts[: solver_config - (not folders)])
        spec = PathFinder.find_spec(below, folders) if below else None


def _top_level(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # one without a spec, such as __main__
        return None
