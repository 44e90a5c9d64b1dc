"""Records which of the user's data files an environment reads.

A stored run uses the list to notice that such a file has changed. This code runs in the worker
process that hosts the environment.
"""

import os
import sys
from pathlib import Path
from typing import Any

from vlatune.errors import is_user_file

SYSTEM_FOLDERS = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/", "/usr/lib", "/usr/share/")
CODE_SUFFIXES = (".py", ".pyc")  # `plugins.source_hash` already tracks the user's code
CACHE_AND_METADATA_FOLDERS = ("/.cache/", "/__pycache__/", ".dist-info/", ".egg-info/")


class DataFiles:
    """Tracks the data files that this process opens from now on, through an audit hook.

    Files that native code opens are not seen.
    """

    def __init__(self) -> None:
        self._is_input: dict[str, bool] = {}
        sys.addaudithook(self._on_audit_event)

    def so_far(self) -> dict[str, bool]:
        """Return the absolute path of each file seen so far, and whether that file is an input.

        An input has only been read. A file that was also written, such as a log, is not one.
        """
        return self._is_input.copy()

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Record a file that is opened, or that a rename overwrites. Ignore other events."""
        if event == "open":
            name, _, flags = arguments
            is_input = (flags & os.O_ACCMODE) == os.O_RDONLY
        elif event == "os.rename":
            _, name, *_ = arguments  # the destination
            is_input = False
        else:
            return
        if not isinstance(name, str | bytes | os.PathLike):  # a file descriptor
            return
        path = str(Path(os.fsdecode(name)).absolute())
        if path in self._is_input:
            self._is_input[path] &= is_input  # a file that was ever written stays a non-input
        elif _could_be_data(path):
            self._is_input[path] = is_input


def _could_be_data(path: str) -> bool:
    """Return whether `path` is the user's own file, and is not code or a cache."""
    return (
        is_user_file(path)
        and not path.startswith(SYSTEM_FOLDERS)
        and not path.endswith(CODE_SUFFIXES)
        and not any(folder in path for folder in CACHE_AND_METADATA_FOLDERS)
    )
