"""LeRobot data sets, versions 2 and 3, read straight from their Parquet and video files."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from vlatune.data.demos import Camera, Demos
from vlatune.data.video import read_frames
from vlatune.errors import InputError
from vlatune.spec import Array

STATE_COLUMNS = ("observation.state", "observation.environment_state")
PICTURES_A_BATCH = 256


def read_hub(repository: str) -> Demos:
    """A video is downloaded only when one of its frames is asked for."""
    from huggingface_hub import snapshot_download

    def download(*patterns: str) -> Path:
        try:
            wanted = list(patterns)
            return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=wanted))
        except Exception as error:  # the client's errors have no common base
            raise InputError(
                "there is no such folder, and no data set of that name could be downloaded "
                f"({type(error).__name__}). Check the name and `hf auth login`, or give a local "
                "folder."
            ) from error

    return read_folder(download("meta/*", "data/*"), lambda video: download(video) / video)


def read_folder(folder: Path, find_video: Callable[[str], Path] | None = None) -> Demos:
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

    columns = [*state_columns, "action", "episode_index", "frame_index", "task_index"]
    files = _parquet_files(folder / "data")
    with _reading("its files"):
        tables = [pyarrow.parquet.ParquetFile(file).read(columns) for file in files]
        if (found := sum(map(len, tables))) != frames or not found:
            raise InputError(
                f"data/ holds {found} steps, and meta/info.json says {frames}. "
                "Copy or download the data set again."
            )
        table = pyarrow.concat_tables(tables)
        values = {name: _numbers(table[name]) for name in columns}
        order = np.lexsort([values["frame_index"][:, 0], values["episode_index"][:, 0]])
        values = {name: column[order] for name, column in values.items()}
        episode, step, task = (values[name][:, 0] for name in columns[-3:])
        tasks, prompt_ids = np.unique(task, return_inverse=True)
        prompts = _prompts(folder)
        videos = _Videos(folder, info, episode, step, find_video or folder.joinpath)
        cameras: dict[str, Camera] = {}
        for key, feature in features.items():
            name = key.removeprefix("observation.images.").removeprefix("observation.")
            if feature["dtype"] == "video":
                cameras[name] = functools.partial(videos.frames, key)
            elif feature["dtype"] == "image":
                cameras[name] = functools.partial(_pictures, files, key, order)
        return Demos(
            np.concatenate([values[name] for name in state_columns], axis=1),
            values["action"],
            np.unique(episode, return_counts=True)[1].cumsum(),
            info.get("fps"),
            [prompts[number] for number in tasks.tolist()],
            prompt_ids,
            cameras,
        )


class _Videos:
    def __init__(
        self, folder: Path, info: Any, episode: Array, step: Array, find: Callable[[str], Path]
    ) -> None:
        self._folder, self._info, self._episode, self._step = folder, info, episode, step
        self._find = functools.cache(find)

    def frames(self, key: str, rows: Array) -> Iterator[Array]:
        with _reading(f"the videos of {key}"):
            for episode, group in itertools.groupby(rows, self._episode.__getitem__):
                file, start = self._place(key, int(episode))
                seconds = start + self._step[list(group)] / self._info["fps"]
                yield from read_frames(self._find(file), seconds, self._info["fps"])

    def _place(self, key: str, episode: int) -> tuple[str, float]:
        """The episode's file, and the second at which it starts there."""
        template = self._info["video_path"]
        if "episode_index" in template:  # version 2 has a file for each episode
            fields = {"episode_chunk": episode // self._info["chunks_size"], "video_key": key}
            return template.format(episode_index=episode, **fields), 0.0
        row = self._episodes[episode]
        fields = {name: row[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
        return template.format(video_key=key, **fields), row[f"videos/{key}/from_timestamp"]

    @functools.cached_property
    def _episodes(self) -> dict[int, dict[str, Any]]:
        rows = []
        for path in _parquet_files(self._folder / "meta/episodes"):
            file = pyarrow.parquet.ParquetFile(path)
            names = [name for name in file.schema_arrow.names if name.startswith("videos/")]
            rows += file.read(["episode_index", *names]).to_pylist()
        return {row["episode_index"]: row for row in rows}


def _pictures(files: Sequence[Path], key: str, order: Array, rows: Array) -> Iterator[Array]:
    """Frames that are kept as PNG or JPEG inside the Parquet files."""
    import cv2

    with _reading(f"the images of {key}"):
        sizes = [pyarrow.parquet.ParquetFile(file).metadata.num_rows for file in files]
        firsts, places = np.cumsum([0, *sizes]), order[rows]
        owners = np.searchsorted(firsts, places, side="right") - 1
        runs = np.flatnonzero((np.diff(owners) != 0) | (np.diff(places) < 0)) + 1
        for owner, run in zip(owners[[0, *runs]], np.split(places, runs), strict=True):
            with pyarrow.parquet.ParquetFile(files[owner], buffer_size=1 << 20) as file:
                batches, end = file.iter_batches(PICTURES_A_BATCH, columns=[key]), firsts[owner]
                for place in run:
                    while place >= end:
                        end += len(batch := next(batches)[0])
                    encoded = np.frombuffer(batch[int(place - end)]["bytes"].as_py(), np.uint8)
                    yield np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[..., ::-1]


def _prompts(folder: Path) -> dict[int, str]:
    if (lines := folder / "meta/tasks.jsonl").is_file():  # version 2
        rows = [json.loads(line) for line in lines.read_bytes().splitlines() if line.strip()]
    else:
        rows = pyarrow.parquet.ParquetFile(folder / "meta/tasks.parquet").read().to_pylist()
    return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}


def _parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/[!.]*.parquet"))


def _numbers(column: Any) -> Array:
    values = column.combine_chunks()
    while pyarrow.types.is_nested(values.type):
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(len(column), -1)


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {what}: {type(error).__name__}: {error}") from None
