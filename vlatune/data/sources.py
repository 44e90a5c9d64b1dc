"""From anything that `--data` takes to demonstrations."""

import re
from pathlib import Path

from vlatune.data.demos import Demos, joined
from vlatune.data.npz import read_npz
from vlatune.errors import InputError


def read_demos(source: str) -> Demos:
    """`source` is an `.npz` file, a folder of them, or a LeRobot data set's folder or hub id."""
    path = Path(source.strip()).expanduser()
    try:
        if path.is_file():
            return read_npz(path)
        if parts := sorted(path.glob("[!.]*.npz")) if not (path / "meta").is_dir() else []:
            return joined([read_npz(part) for part in parts])
        from vlatune.data import lerobot  # pyarrow is slow to import

        if path.is_dir():
            return lerobot.read_folder(path)
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix.lower() != ".npz":
            return lerobot.read_hub(source)
        raise InputError("there is no such file or folder.")
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
