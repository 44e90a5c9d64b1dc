"""Reads LeRobot data sets of versions 2 and 3 from their Parquet and video files.

The lerobot package is not needed. A *row* is a position in the data's Parquet files, taken in
order of their names. A *step* is a position after the rows are sorted by episode and frame.
"""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from vlatune.arrays import Array
from vlatune.data.demos import Demos, FrameReader, camera_name
from vlatune.data.images import decode_image
from vlatune.data.modality import MODALITY_FILE, Modality
from vlatune.data.video import read_frames
from vlatune.errors import InputError

# Each entry lists columns that are joined, in order. The first entry that a data set has is used.
STATE_COLUMNS = (
    ("observation.state", "observation.environment_state"),
    ("observation.state",),
    ("observation.environment_state",),
    ("state",),  # openpi's LIBERO data
    ("joint_position", "gripper_position"),  # openpi's DROID data
)
ACTION_COLUMNS = (("action",), ("actions",))  # lerobot's name, and openpi's
# The first of these that is stored orders an episode's rows. NVIDIA's data has no frame_index.
ORDER_COLUMNS = ("frame_index", "index", "timestamp")
IMAGES_PER_READ = 256
READ_BUFFER_BYTES = 1 << 20

log = logging.getLogger("vlatune")


def read_hub(repository: str) -> Demos:
    """Read a data set from the Hugging Face Hub. Each video is downloaded when first needed."""
    from huggingface_hub import snapshot_download

    def download(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
        except Exception as error:  # the hub client's errors have no common base class
            raise InputError(
                "there is no such folder, and no data set of that name could be downloaded "
                f"({type(error).__name__}). Check the name and `hf auth login`, or give a local "
                "folder."
            ) from error

    def download_video(relative_path: str) -> Path:
        return download([relative_path]) / relative_path

    return read_folder(download(["meta/*", "data/*"]), download_video)


def read_folder(folder: Path, find_video: Callable[[str], Path] | None = None) -> Demos:
    """Read the data set in `folder`. Camera frames are read later, when they are asked for.

    `find_video` turns a video's path within the data set into a local file. By default, videos
    are looked for in `folder`.
    """
    try:
        info = json.loads((folder / "meta/info.json").read_bytes())
        features = info["features"]
        step_count = info["total_frames"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"this is not a LeRobot data set: meta/info.json cannot be read ({error!r}). "
            "Give the data set's top folder, or an .npz file."
        ) from None
    state_columns = _choose_columns("state", STATE_COLUMNS, features)
    action_columns = _choose_columns("action", ACTION_COLUMNS, features)

    with _as_input_error("the data set's files"):
        table = _Table(_parquet_files(folder / "data"), step_count)
        _, episode_lengths = np.unique(table.episode_index, return_counts=True)
        task_indices, prompt_ids = np.unique(table.column("task_index")[:, 0], return_inverse=True)
        prompt_by_task = _read_prompts(folder)
        modality = Modality(folder, table.column) if (folder / MODALITY_FILE).is_file() else None
        videos = _Videos(
            folder, info, table.episode_index, table.frame_index, find_video or folder.joinpath
        )
        return Demos(
            state=np.concatenate([table.column(name) for name in state_columns], axis=1),
            action=np.concatenate([table.column(name) for name in action_columns], axis=1),
            episode_ends=episode_lengths.cumsum(),
            rate_hz=info.get("fps"),
            prompts=[prompt_by_task[task] for task in task_indices.tolist()],
            prompt_ids=prompt_ids,
            cameras=_find_cameras(features, table, videos, modality),
            modality=modality,
        )


def _choose_columns(
    what: str, choices: Sequence[tuple[str, ...]], features: Collection[str]
) -> tuple[str, ...]:
    """Return the first of `choices` whose columns are all among the data set's `features`."""
    for columns in choices:
        if all(name in features for name in columns):
            return columns
    accepted = ", ".join(" + ".join(columns) for columns in choices)
    raise InputError(
        f"the data set has no {what}. It needs one of: {accepted}. It has {', '.join(features)}."
    )


def _find_cameras(
    features: Mapping[str, Any], table: "_Table", videos: "_Videos", modality: Modality | None
) -> dict[str, FrameReader]:
    """Return a frame reader for each feature that is a video or an image, by its camera's name."""
    cameras: dict[str, FrameReader] = {}
    for key, feature in features.items():
        if feature["dtype"] == "image":
            reader = functools.partial(_embedded_frames, table.files, key, table.row_of_step)
            cameras[camera_name(key)] = reader
        elif feature["dtype"] == "video":
            # NVIDIA's data sets still list the full-size videos that they were shipped without.
            is_unlisted = modality is not None and key not in modality.camera_features.values()
            if is_unlisted and not videos.has_first_episode(key):
                log.info("The data lists the camera %s, but has no videos of it.", key)
            else:
                cameras[camera_name(key)] = functools.partial(videos.frames, key)
    return cameras


class _Table:
    """The Parquet `files` of a data set, as one table that is sorted by episode and frame.

    Attributes:
        row_of_step: The row [steps] of the files at which each step is stored.
        episode_index: The episode [steps] that each step belongs to.
        frame_index: Each step's position [steps] within its episode.
    """

    def __init__(self, files: Sequence[Path], expected_rows: int) -> None:
        self.files = files
        self._columns: dict[str, Array] = {}
        row_count = 0
        for path in files:
            with _as_input_error(_name_in_data_set(path)):
                row_count += pyarrow.parquet.read_metadata(path).num_rows
        if row_count != expected_rows or row_count == 0:
            raise InputError(
                f"data/ holds {row_count} steps, and meta/info.json says {expected_rows}. "
                "Copy or download the data set again."
            )
        stored_columns = pyarrow.parquet.read_schema(files[0]).names
        order_column = next((name for name in ORDER_COLUMNS if name in stored_columns), None)
        order = self._read_rows(order_column)[:, 0] if order_column else np.arange(row_count)
        episode_of_row = self._read_rows("episode_index")[:, 0]
        self.row_of_step = np.lexsort([order, episode_of_row])
        self.episode_index = episode_of_row[self.row_of_step]
        if order_column == "frame_index":
            self.frame_index = order[self.row_of_step]
        else:
            episode_starts = np.searchsorted(self.episode_index, self.episode_index)
            self.frame_index = np.arange(row_count) - episode_starts

    def column(self, name: str) -> Array:
        """Return a column of numbers as [steps, size]."""
        if name not in self._columns:
            self._columns[name] = self._read_rows(name)[self.row_of_step]
        return self._columns[name]

    def _read_rows(self, name: str) -> Array:
        """Return a column of numbers as [rows, size], in the order in which it is stored."""
        parts = []
        for path in self.files:
            where = _name_in_data_set(path)
            with _as_input_error(where), pyarrow.parquet.ParquetFile(path) as file:
                if name not in file.schema_arrow.names:
                    raise InputError(
                        f"{where} has no column {name!r}. It has "
                        f"{', '.join(file.schema_arrow.names)}."
                    )
                parts.append(file.read([name]).select([name]))
        with _as_input_error(f"the column {name!r}"):
            return _column_to_array(pyarrow.concat_tables(parts)[name])


def _name_in_data_set(path: Path) -> str:
    """Return a Parquet file's path from the data set's folder, as data/CHUNK/FILE."""
    return f"data/{path.parent.name}/{path.name}"


class _Videos:
    """Reads the frames of the cameras that a data set stores as video files.

    `info` is the content of meta/info.json. `episode_index` and `frame_index` [steps] give each
    step's episode, and its position within that episode.
    """

    def __init__(
        self,
        folder: Path,
        info: Any,
        episode_index: Array,
        frame_index: Array,
        find_video: Callable[[str], Path],
    ) -> None:
        self._folder = folder
        self._info = info
        self._episode_index = episode_index
        self._frame_index = frame_index
        self._find_video = functools.cache(find_video)

    def frames(self, key: str, steps: Array) -> Iterator[Array]:
        """Yield the frames of the feature `key` at the increasing `steps`."""
        with _as_input_error(f"the videos of {key}"):
            fps = self._info["fps"]
            by_episode = itertools.groupby(steps, lambda step: self._episode_index[step])
            for episode, episode_steps in by_episode:
                relative_path, start_seconds = self._locate_episode(key, int(episode))
                timestamps = start_seconds + self._frame_index[list(episode_steps)] / fps
                yield from read_frames(self._find_video(relative_path), timestamps, fps)

    def has_first_episode(self, key: str) -> bool:
        """Return whether the video of the feature `key` exists for the first episode."""
        relative_path, _ = self._locate_episode(key, int(self._episode_index[0]))
        return self._find_video(relative_path).is_file()

    def _locate_episode(self, key: str, episode: int) -> tuple[str, float]:
        """Return the path of an episode's video, and the time in seconds at which it starts."""
        template = self._info["video_path"]
        if "episode_index" in template:  # version 2 has one file per episode
            chunk = episode // self._info["chunks_size"]
            return template.format(video_key=key, episode_chunk=chunk, episode_index=episode), 0.0
        metadata = self._episode_metadata[episode]
        relative_path = template.format(
            video_key=key,
            chunk_index=metadata[f"videos/{key}/chunk_index"],
            file_index=metadata[f"videos/{key}/file_index"],
        )
        return relative_path, metadata[f"videos/{key}/from_timestamp"]

    @functools.cached_property
    def _episode_metadata(self) -> dict[int, dict[str, Any]]:
        """The video columns of version 3's meta/episodes table, by episode index."""
        records = []
        for path in _parquet_files(self._folder / "meta/episodes"):
            file = pyarrow.parquet.ParquetFile(path)
            names = [name for name in file.schema_arrow.names if name.startswith("videos/")]
            records += file.read(["episode_index", *names]).to_pylist()
        return {record["episode_index"]: record for record in records}


def _embedded_frames(
    files: Sequence[Path], key: str, row_of_step: Array, steps: Array
) -> Iterator[Array]:
    """Yield the frames at `steps` of a camera stored as PNG or JPEG inside the Parquet files."""
    with _as_input_error(f"the images of {key}"):
        row_counts = [pyarrow.parquet.ParquetFile(file).metadata.num_rows for file in files]
        first_rows = np.cumsum([0, *row_counts])
        rows = row_of_step[steps]
        file_indices = np.searchsorted(first_rows, rows, side="right") - 1
        # A file can only be read forward, so a new pass begins wherever the rows change files or
        # go backward.
        begins_pass = (np.diff(file_indices) != 0) | (np.diff(rows) < 0)
        pass_starts = np.flatnonzero(begins_pass) + 1
        pass_files = file_indices[[0, *pass_starts]]
        for file_index, pass_rows in zip(pass_files, np.split(rows, pass_starts), strict=True):
            yield from _decode_images(files[file_index], key, pass_rows - first_rows[file_index])


def _decode_images(path: Path, key: str, rows: Array) -> Iterator[Array]:
    """Yield the RGB images in column `key` of one Parquet file, at its increasing `rows`."""
    with pyarrow.parquet.ParquetFile(path, buffer_size=READ_BUFFER_BYTES) as file:
        batches = file.iter_batches(IMAGES_PER_READ, columns=[key])
        batch_end = 0
        for row in rows.tolist():
            while row >= batch_end:
                images = next(batches).column(0)
                batch_start = batch_end
                batch_end += len(images)
            yield decode_image(images[row - batch_start]["bytes"].as_py())


def _read_prompts(folder: Path) -> dict[int, str]:
    """Return the instruction of each task index."""
    version_2_file = folder / "meta/tasks.jsonl"
    if version_2_file.is_file():
        lines = version_2_file.read_bytes().splitlines()
        tasks = [json.loads(line) for line in lines if line.strip()]
    else:
        tasks = pyarrow.parquet.ParquetFile(folder / "meta/tasks.parquet").read().to_pylist()
    # Version 3 may keep the text as a pandas index, which Parquet stores under this default name.
    return {task["task_index"]: task.get("task", task.get("__index_level_0__")) for task in tasks}


def _parquet_files(folder: Path) -> list[Path]:
    """List the Parquet files in the subfolders of `folder`, in order, leaving out hidden files."""
    return sorted(folder.glob("*/[!.]*.parquet"))


def _column_to_array(column: Any) -> Array:
    """Convert an Arrow column of numbers, or of nested lists of them, to [rows, size]."""
    values = column.combine_chunks()
    while pyarrow.types.is_nested(values.type):
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(len(column), -1)


@contextlib.contextmanager
def _as_input_error(what: str) -> Iterator[None]:
    """Report the errors that a damaged data set causes as an `InputError` about `what`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {what}: {type(error).__name__}: {error}") from None
