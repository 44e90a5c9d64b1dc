"""Which of the user's data files an environment reads. This runs in its worker."""

import os
import sys
from pathlib import Path
from typing import Any

from vlatune.errors import is_user_file

SYSTEM_FOLDERS = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/", "/usr/lib", "/usr/share/")
CODE_SUFFIXES = (".py", ".pyc")  # source_hash covers these
NOT_DATA = ("/.cache/", "/__pycache__/", ".dist-info/", ".egg-info/")


class DataFiles:
    """Sees every file that Python opens from now on. It cannot see what native code opens."""

    def __init__(self) -> None:
        self._is_input: dict[str, bool] = {}
        sys.addaudithook(self._note)

    def so_far(self) -> dict[str, bool]:
        """Each file, and whether it is an input. A log or a cache that it also writes is not."""
        return self._is_input.copy()

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            name, _, flags = arguments
            is_input = flags & os.O_ACCMODE == os.O_RDONLY
        elif event == "os.rename":
            name = arguments[1]
            is_input = False
        else:
            return
        if not isinstance(name, str | bytes | os.PathLike):
            return
        path = str(Path(os.fsdecode(name)).absolute())
        if self._is_input.get(path) not in (is_input, False) and _could_be_data(path):
            self._is_input[path] = is_input


def _could_be_data(path: str) -> bool:
    return (
        is_user_file(path)
        and not path.startswith(SYSTEM_FOLDERS)
        and not path.endswith(CODE_SUFFIXES)
        and not any(part in path for part in NOT_DATA)
    )
