"""Find which of the user's own files a Python file imports, without running any of them."""

import ast
import importlib.util
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from vlatune.errors import InputError, is_user_file


def user_source_files(first: Path, package: str = "") -> dict[Path, set[str]]:
    """Return the file `first` and every user file that it imports, directly or indirectly.

    Each file maps to the dotted names that it imports. `package` is the package that contains
    `first`, which is needed to resolve relative imports.
    """
    imports_by_file: dict[Path, set[str]] = {}
    pending = [(first.resolve(), package)]
    while pending:
        file, file_package = pending.pop()
        if file in imports_by_file:
            continue
        names = set(_imported_names(file, file_package)) if file.suffix == ".py" else set()
        imports_by_file[file] = names
        for name in names:
            pending.extend(_user_files_run_by_import(name))
    return imports_by_file


def require_unshadowed_imports(script: Path) -> None:
    """Raise an InputError if `script` would import some other module in place of one beside it.

    A process holds one module per name. If a policy and an environment in different folders each
    have a `utils.py`, the second would silently get the first one's.
    """
    top_level_names = {
        name.partition(".")[0] for names in user_source_files(script).values() for name in names
    }
    for name in sorted(top_level_names - {"vlatune"}):
        sibling = _file_of(PathFinder.find_spec(name, [str(script.parent)]))
        imported = _file_of(_find_top_level(name))
        if sibling and imported and sibling != imported:
            raise InputError(
                f"the file imports {name}, which here means {imported} and not {sibling}. "
                "Rename one of them."
            )


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """Yield the absolute dotted name of everything that `file` imports.

    `from a import b` yields "a.b", because b may be a module.
    """
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # importing the file will report this
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            # In a relative import, each dot after the first goes up one package.
            parent = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for alias in node.names:
                yield ".".join(part for part in (parent, node.module, alias.name) if part)


def _user_files_run_by_import(name: str) -> Iterator[tuple[Path, str]]:
    """Yield (file, its package) for each user file that importing the dotted `name` would run."""
    parts = name.split(".")
    search_folders: list[str] = []
    for index, part in enumerate(parts):
        spec = PathFinder.find_spec(part, search_folders) if index else _find_top_level(part)
        if spec is None:
            return
        search_folders = list(spec.submodule_search_locations or ())
        if spec.origin and Path(spec.origin).is_file():
            if not is_user_file(spec.origin):
                return
            is_package = bool(search_folders)
            package_parts = parts[: index + 1] if is_package else parts[:index]
            yield Path(spec.origin).resolve(), ".".join(package_parts)


def _find_top_level(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # the module is loaded but has no spec, as __main__ may be
        return None


def _file_of(spec: ModuleSpec | None) -> Path | None:
    if spec is None or not spec.origin:
        return None
    return Path(spec.origin).resolve()
