"""Chooses the reader for whatever `--data` names."""

import re
from pathlib import Path

from vlatune.data.demos import Demos, concatenate_demos
from vlatune.data.npz import read_npz
from vlatune.errors import InputError

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")  # owner/name


def read_demos(source: str) -> Demos:
    """Read an `.npz` file, a folder of them, or a LeRobot data set given as a folder or hub id."""
    try:
        return _read_source(source)
    except InputError as error:
        # The readers' messages begin in lower case, because they follow this prefix.
        raise InputError(f"{source}: {error}") from None


def _read_source(source: str) -> Demos:
    """Work out what kind of source this is, and call its reader."""
    path = Path(source.strip()).expanduser()
    if path.is_file():
        return read_npz(path)
    is_lerobot_folder = (path / "meta").is_dir()
    if not is_lerobot_folder:
        npz_files = sorted(path.glob("[!.]*.npz"))
        if npz_files:
            return concatenate_demos([read_npz(file) for file in npz_files])

    from vlatune.data import lerobot  # pyarrow is slow to import

    if path.is_dir():
        return lerobot.read_folder(path)
    if HUB_ID.fullmatch(source) and path.suffix.lower() != ".npz":
        return lerobot.read_hub(source)
    raise InputError("there is no such file or folder.")
