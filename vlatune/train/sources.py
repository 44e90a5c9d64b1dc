"""Demonstrations from an `.npz` file or a LeRobot data set."""

import json
import logging
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from vlatune.errors import InputError
from vlatune.spec import Array
from vlatune.train.demos import Demos

NPZ_ARRAYS = ("state", "action", "episode_ends")
STATE_COLUMNS = ("observation.state", "observation.environment_state")

log = logging.getLogger("vlatune")


def read_demos(source: str) -> Demos:
    """`source` is an `.npz` file, a LeRobot data set's folder, or its id on the hub."""
    path = Path(source.strip()).expanduser()
    try:
        if path.is_file():
            return _read_npz(path)
        if path.is_dir():
            return _read_lerobot(path)
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix.lower() != ".npz":
            return _read_lerobot(_download(source))
        raise InputError("there is no such file or folder.")
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _read_npz(path: Path) -> Demos:
    if not zipfile.is_zipfile(path):
        raise InputError("this is not a whole .npz file. Write one with numpy.savez.")
    try:
        with np.load(path) as file:
            if lacking := [name for name in NPZ_ARRAYS if name not in file]:
                raise InputError(
                    f"it lacks the array {lacking[0]!r}. It needs {', '.join(NPZ_ARRAYS)}, "
                    f"and has {', '.join(file) or 'none'}."
                )
            return Demos(*(file[name] for name in NPZ_ARRAYS))
    except InputError:
        raise
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read it as arrays of numbers: {error}") from None


def _read_lerobot(folder: Path) -> Demos:
    """Versions 2 and 3 of the format both keep one row a step in Parquet files under `data/`."""
    import pyarrow
    import pyarrow.parquet

    try:
        info = json.loads((folder / "meta/info.json").read_bytes())
        features, frames = info["features"], info["total_frames"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"this is not a LeRobot data set: meta/info.json cannot be read ({error!r}). "
            "Give the data set's top folder, or an .npz file."
        ) from None
    state_columns = [name for name in STATE_COLUMNS if name in features]
    if not state_columns or "action" not in features:
        raise InputError(f"it needs observation.state and action, and has {', '.join(features)}.")
    if cameras := [name for name, kind in features.items() if kind["dtype"] in ("image", "video")]:
        log.warning("The policy will see the state only, and not %s.", ", ".join(cameras))

    columns = [*state_columns, "action", "episode_index", "frame_index"]
    files = sorted(folder.glob("data/*/[!.]*.parquet"))
    try:
        tables = [pyarrow.parquet.ParquetFile(file).read(columns) for file in files]
        if (found := sum(map(len, tables))) != frames or not found:
            raise InputError(
                f"data/ holds {found} steps, and meta/info.json says {frames}. "
                "Copy or download the data set again."
            )
        table = pyarrow.concat_tables(tables)
        table = table.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])

        def column(name: str) -> Array:
            values = table[name].combine_chunks()
            while pyarrow.types.is_nested(values.type):
                values = values.flatten()
            return values.to_numpy(zero_copy_only=False).reshape(len(table), -1)

        state = np.concatenate([column(name) for name in state_columns], axis=1)
        _, lengths = np.unique(column("episode_index"), return_counts=True)
        return Demos(state, column("action"), lengths.cumsum(), info.get("fps"))
    except InputError:
        raise
    except (OSError, KeyError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read the Parquet files in data/: {error}") from None


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        wanted = ["meta/info.json", "data/*"]
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=wanted))
    except Exception as error:  # the client's errors have no common base
        raise InputError(
            "there is no such folder, and no data set of that name could be downloaded "
            f"({type(error).__name__}). Check the name and `hf auth login`, or give a local folder."
        ) from error
