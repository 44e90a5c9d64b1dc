"""Reads LeRobot data sets of versions 2 and 3 from their Parquet and video files.

The lerobot package is not needed. A *row* is a position in the data's Parquet files, taken in
order of their names. A *step* is a position after the rows are sorted by episode and frame.
"""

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

from vlatune.data.demos import Demos, FrameReader
from vlatune.data.video import read_frames
from vlatune.errors import InputError
from vlatune.spec import Array

STATE_COLUMNS = ("observation.state", "observation.environment_state")  # joined, in this order
INDEX_COLUMNS = ("episode_index", "frame_index", "task_index")
IMAGES_PER_READ = 256
READ_BUFFER_BYTES = 1 << 20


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
    state_columns = [name for name in STATE_COLUMNS if name in features]
    if not state_columns or "action" not in features:
        raise InputError(
            f"the data set needs observation.state and action, and has {', '.join(features)}."
        )

    files = _parquet_files(folder / "data")
    with _as_input_error("the data set's files"):
        columns = _read_columns(files, [*state_columns, "action", *INDEX_COLUMNS], step_count)
        row_of_step = np.lexsort([columns["frame_index"][:, 0], columns["episode_index"][:, 0]])
        columns = {name: column[row_of_step] for name, column in columns.items()}
        episode_index = columns["episode_index"][:, 0]
        frame_index = columns["frame_index"][:, 0]
        _, episode_lengths = np.unique(episode_index, return_counts=True)
        task_indices, prompt_ids = np.unique(columns["task_index"][:, 0], return_inverse=True)
        prompt_by_task = _read_prompts(folder)

        videos = _Videos(folder, info, episode_index, frame_index, find_video or folder.joinpath)
        cameras: dict[str, FrameReader] = {}
        for key, feature in features.items():
            name = key.removeprefix("observation.images.").removeprefix("observation.")
            if feature["dtype"] == "video":
                cameras[name] = functools.partial(videos.frames, key)
            elif feature["dtype"] == "image":
                cameras[name] = functools.partial(_embedded_frames, files, key, row_of_step)

        return Demos(
            state=np.concatenate([columns[name] for name in state_columns], axis=1),
            action=columns["action"],
            episode_ends=episode_lengths.cumsum(),
            rate_hz=info.get("fps"),
            prompts=[prompt_by_task[task] for task in task_indices.tolist()],
            prompt_ids=prompt_ids,
            cameras=cameras,
        )


def _read_columns(files: Sequence[Path], names: list[str], expected_rows: int) -> dict[str, Array]:
    """Read the named numeric columns of all `files`, each as an array [rows, size]."""
    tables = [pyarrow.parquet.ParquetFile(file).read(names) for file in files]
    row_count = sum(len(table) for table in tables)
    if row_count != expected_rows or row_count == 0:
        raise InputError(
            f"data/ holds {row_count} steps, and meta/info.json says {expected_rows}. "
            "Copy or download the data set again."
        )
    table = pyarrow.concat_tables(tables)
    return {name: _column_to_array(table[name]) for name in names}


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
    import cv2

    with pyarrow.parquet.ParquetFile(path, buffer_size=READ_BUFFER_BYTES) as file:
        batches = file.iter_batches(IMAGES_PER_READ, columns=[key])
        batch_end = 0
        for row in rows.tolist():
            while row >= batch_end:
                images = next(batches).column(0)
                batch_start = batch_end
                batch_end += len(images)
            encoded = np.frombuffer(images[row - batch_start]["bytes"].as_py(), np.uint8)
            bgr = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
            yield bgr[..., ::-1]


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
