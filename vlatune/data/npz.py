"""Demonstrations in an `.npz` file. docs/training.md lists its arrays."""

import contextlib
import dataclasses
import functools
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from vlatune.data.demos import Demos, rises
from vlatune.errors import InputError
from vlatune.spec import Array

ARRAYS = ("state", "action", "episode_ends", "prompt", "frame_steps")
DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def read_npz(path: Path) -> Demos:
    if not zipfile.is_zipfile(path):
        raise InputError("this is not a whole .npz file. Write one with numpy.savez.")
    try:
        with np.load(path) as file:
            names = list(file)
            arrays = {name: file[name] for name in ARRAYS if name in names}
        shapes = {name: _frames_shape(path, name) for name in names if name not in ARRAYS}
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"cannot read it as arrays of numbers: {error}") from None
    lacked = {name.rstrip("s"): name for name in ARRAYS if name not in names}
    for name in names:
        if meant := lacked.get(name.lower().rstrip("s")):
            raise InputError(f"it has the array {name!r}, which must be named {meant!r}.")
    needed = ARRAYS[:3] if "action" in arrays else ARRAYS[:1]
    if lacking := [name for name in needed if name not in arrays]:
        raise InputError(
            f"it lacks the array {lacking[0]!r}. It needs {', '.join(needed)}, "
            f"and has {', '.join(names) or 'none'}."
        )
    steps = len(np.atleast_1d(arrays["state"]))
    arrays = {"action": np.empty((steps, 0)), "episode_ends": np.array([steps]), **arrays}
    demos = Demos(*(arrays[name] for name in ARRAYS[:3]))
    if "prompt" in arrays:
        demos = _with_prompts(demos, arrays["prompt"].ravel())
    counts = {name: shape[0] for name, shape in shapes.items() if shape}
    return _with_cameras(demos, path, counts, arrays.get("frame_steps"))


def _with_prompts(demos: Demos, texts: Array) -> Demos:
    lengths = np.diff(demos.episode_ends, prepend=0)
    repeats: dict[int, Array | int] = {len(demos): 1, len(lengths): lengths, 1: len(demos)}
    if texts.dtype.kind not in "US" or len(texts) not in repeats:
        raise InputError("prompt must be strings: one in all, one an episode or one a step.")
    prompts, ids = np.unique(texts, return_inverse=True)
    prompts = np.char.decode(prompts, "utf-8", "replace") if texts.dtype.kind == "S" else prompts
    return dataclasses.replace(
        demos, prompts=prompts.tolist(), prompt_ids=np.repeat(ids, repeats[len(texts)])
    )


def _with_cameras(
    demos: Demos, path: Path, counts: Mapping[str, int], frame_steps: Array | None
) -> Demos:
    steps = np.arange(len(demos)) if frame_steps is None else frame_steps.ravel()
    if not rises(steps, 0, len(demos) - 1):
        raise InputError(f"frame_steps must be whole numbers that rise, below {len(demos)}.")
    steps = steps.astype(np.int64)
    for name, count in counts.items():
        if count != len(steps):
            raise InputError(
                f"the camera {name!r} has {count} frames for {len(steps)} steps. If only some "
                "steps have a frame, list them in frame_steps."
            )
    cameras = {name: functools.partial(_frames, path, name, steps) for name in counts}
    return dataclasses.replace(demos, cameras=cameras, frame_steps=steps)


def _frames_shape(path: Path, name: str) -> tuple[int, ...] | None:
    """The array's shape if it holds frames; anything with fewer axes is the user's own business."""
    with _open_array(path, name) as (_, shape, _):
        return shape if len(shape) >= 4 else None


def _frames(path: Path, name: str, frame_steps: Array, steps: Array) -> Iterator[Array]:
    """One at a time, where `numpy.load` would read them all."""
    try:
        with _open_array(path, name) as (file, shape, is_plain_bytes):
            if shape[3:] != (3,) or not is_plain_bytes:
                raise ValueError(
                    "it must be uint8 RGB of shape [frames, H, W, 3], in C order; its shape is "
                    f"{list(shape)}. --camera names the arrays to use."
                )
            start, size = file.tell(), math.prod(shape[1:])
            for place in np.searchsorted(frame_steps, steps).tolist():
                file.seek(start + place * size)
                yield np.frombuffer(file.read(size), np.uint8).reshape(shape[1:])
    except DAMAGE as error:
        raise InputError(f"{path}: cannot read the camera {name!r}: {error}") from None


@contextlib.contextmanager
def _open_array(path: Path, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool]]:
    with zipfile.ZipFile(path) as archive:
        if f"{name}.npy" not in archive.namelist():
            raise ValueError(f"{name} is not an array")
        with archive.open(f"{name}.npy") as file:
            np.lib.format.read_magic(file)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
            yield file, shape, dtype == np.uint8 and not is_fortran
