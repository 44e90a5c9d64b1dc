"""Reads demonstrations from an `.npz` file. docs/training.md describes the arrays in it."""

import contextlib
import dataclasses
import functools
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from vlatune.data.demos import Demos, are_increasing_integers
from vlatune.errors import InputError
from vlatune.spec import Array

TRAINING_ARRAYS = ("state", "action", "episode_ends")
# Any other array is a camera if it has at least CAMERA_AXES axes, and is ignored if it has fewer.
KNOWN_ARRAYS = (*TRAINING_ARRAYS, "prompt", "frame_steps")
CAMERA_AXES = 4  # [frames, H, W, 3]
READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class OpenArray(NamedTuple):
    """An array inside an `.npz` file, of which only the header has been read."""

    file: IO[bytes]  # positioned at the first element
    shape: tuple[int, ...]
    is_c_order_uint8: bool


def read_npz(path: Path) -> Demos:
    """Read and validate the file. Camera frames are read later, when they are asked for.

    A file with no `action` array holds only observations, and needs only `state`.
    """
    if not zipfile.is_zipfile(path):
        raise InputError("this is not a complete .npz file. Write one with numpy.savez.")
    try:
        with np.load(path) as file:
            names = list(file)
            arrays = {name: file[name] for name in KNOWN_ARRAYS if name in names}
        frame_counts = _count_frames(path, [name for name in names if name not in KNOWN_ARRAYS])
    except InputError:
        raise
    except READ_ERRORS as error:
        raise InputError(f"cannot read the file as arrays of numbers: {error}") from None
    _check_array_names(names)

    step_count = len(np.atleast_1d(arrays["state"]))
    demos = Demos(
        state=arrays["state"],
        action=arrays.get("action", np.empty((step_count, 0))),
        episode_ends=arrays.get("episode_ends", np.array([step_count])),
    )
    if "prompt" in arrays:
        demos = _with_prompts(demos, arrays["prompt"].ravel())
    return _with_cameras(demos, path, frame_counts, arrays.get("frame_steps"))


def _check_array_names(names: Sequence[str]) -> None:
    """Refuse a name that is wrong only in its case or its plural, and any missing array."""
    absent_by_singular = {name.rstrip("s"): name for name in KNOWN_ARRAYS if name not in names}
    for name in names:
        intended = absent_by_singular.get(name.lower().rstrip("s"))
        if intended:
            raise InputError(f"the file has the array {name!r}, which must be named {intended!r}.")
    required = TRAINING_ARRAYS if "action" in names else ("state",)
    for name in required:
        if name not in names:
            raise InputError(
                f"the file lacks the array {name!r}. It needs {', '.join(required)}, "
                f"and has {', '.join(names) or 'none'}."
            )


def _with_prompts(demos: Demos, texts: Array) -> Demos:
    """Add the `prompt` array, which has one string in all, one per episode or one per step."""
    episode_lengths = np.diff(demos.episode_ends, prepend=0)
    if texts.dtype.kind not in "US" or len(texts) not in (1, len(episode_lengths), len(demos)):
        raise InputError("prompt must be strings: one in all, one per episode or one per step.")
    prompts, prompt_ids = np.unique(texts, return_inverse=True)
    if texts.dtype.kind == "S":
        prompts = np.char.decode(prompts, "utf-8", "replace")
    if len(texts) == 1:
        prompt_ids = np.repeat(prompt_ids, len(demos))
    elif len(texts) == len(episode_lengths):
        prompt_ids = np.repeat(prompt_ids, episode_lengths)
    return dataclasses.replace(demos, prompts=prompts.tolist(), prompt_ids=prompt_ids)


def _with_cameras(
    demos: Demos, path: Path, frame_counts: Mapping[str, int], frame_steps: Array | None
) -> Demos:
    """Add a frame reader for each camera, after checking that it has the right number of frames."""
    steps = np.arange(len(demos)) if frame_steps is None else frame_steps.ravel()
    if not are_increasing_integers(steps, 0, len(demos) - 1):
        raise InputError(f"frame_steps must be increasing integers from 0 to {len(demos) - 1}.")
    steps = steps.astype(np.int64)
    for name, count in frame_counts.items():
        if count != len(steps):
            raise InputError(
                f"the camera {name!r} has {count} frames for {len(steps)} steps. If only some "
                "steps have a frame, list them in frame_steps."
            )
    cameras = {name: functools.partial(_read_frames, path, name, steps) for name in frame_counts}
    return dataclasses.replace(demos, cameras=cameras, frame_steps=steps)


def _count_frames(path: Path, names: Sequence[str]) -> dict[str, int]:
    """Return the number of frames in each of the named arrays that is a camera."""
    frame_counts = {}
    for name in names:
        with _open_array(path, name) as array:
            if len(array.shape) >= CAMERA_AXES:
                frame_counts[name] = array.shape[0]
    return frame_counts


def _read_frames(path: Path, camera: str, frame_steps: Array, steps: Array) -> Iterator[Array]:
    """Yield a camera's frames at `steps` one at a time. `numpy.load` would read all of them."""
    try:
        with _open_array(path, camera) as array:
            if array.shape[3:] != (3,) or not array.is_c_order_uint8:
                raise ValueError(
                    "the array must be uint8 RGB of shape [frames, H, W, 3], in C order; its shape "
                    f"is {list(array.shape)}. --camera names the arrays to use."
                )
            data_offset = array.file.tell()
            frame_shape = array.shape[1:]
            frame_bytes = math.prod(frame_shape)
            for frame_index in np.searchsorted(frame_steps, steps).tolist():
                array.file.seek(data_offset + frame_index * frame_bytes)
                yield np.frombuffer(array.file.read(frame_bytes), np.uint8).reshape(frame_shape)
    except READ_ERRORS as error:
        raise InputError(f"{path}: cannot read the camera {camera!r}: {error}") from None


@contextlib.contextmanager
def _open_array(path: Path, name: str) -> Iterator[OpenArray]:
    """Open one array of an `.npz` file, which is a zip archive of `.npy` files."""
    with zipfile.ZipFile(path) as archive:
        if f"{name}.npy" not in archive.namelist():
            raise ValueError(f"{name} is not an array")
        with archive.open(f"{name}.npy") as file:
            np.lib.format.read_magic(file)
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            yield OpenArray(file, shape, dtype == np.uint8 and not is_fortran_order)
