"""Reads demonstrations from an `.npz` file. docs/training.md describes the arrays in it."""

import dataclasses
import functools
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vlatune.arrays import Array
from vlatune.data.demos import Demos, are_increasing_integers
from vlatune.data.npz_frames import COLOR_AXES, READ_ERRORS, ArrayHeader, read_frames, read_header
from vlatune.errors import InputError
from vlatune.observation import INSTRUCTION_KEYS

KNOWN_ARRAYS = ("state", "action", "episode_ends", "prompt", "frame_steps")
# `serve --record` saves each step's predicted actions under this name. They are not gray frames.
RECORDED_CHUNKS = "chunks"
# Text under one of these names, in any case or in the plural, is meant as the instruction.
INSTRUCTION_LIKE_NAMES = (*INSTRUCTION_KEYS, "language", "lang", "task_name")
# The arrays with which other tools mark episodes: a flag per step, an episode's number per step,
# and a number per episode. Names are in the singular.
EPISODE_FLAGS = ("done", "terminal", "terminated", "truncated", "timeout", "is_first", "is_last")
EPISODE_NUMBERS = ("episode", "episode_index", "episode_idx", "episode_id")
EPISODE_EXTENTS = ("episode_start", "episode_length", "traj_length")


def read_npz(path: Path) -> Demos:
    """Read and validate the file. Camera frames are read later, when they are asked for.

    A file with no `action` array holds only observations, and one with no `episode_ends` holds
    one episode. Nothing is unpickled.
    """
    if not zipfile.is_zipfile(path):
        raise InputError("this is not a complete .npz file. Write one with numpy.savez.")
    try:
        with np.load(path, allow_pickle=False) as file:
            return _read_arrays(path, file)
    except InputError:
        raise
    except READ_ERRORS as error:
        raise InputError(f"cannot read the file as arrays of numbers: {error}") from None


def _read_arrays(path: Path, file: Mapping[str, Array]) -> Demos:
    """Build the demonstrations from the open `file`, which loads an array when it is indexed."""
    headers = {name: read_header(path, name) for name in file}
    _check_array_names(headers)
    prompt_name = _find_prompt_array(headers)
    arrays = {}
    for name, header in headers.items():
        if name not in KNOWN_ARRAYS and name != prompt_name:
            continue
        if header.dtype.hasobject:
            raise InputError(
                f"{name!r} holds Python objects, which are never unpickled. Save arrays of "
                "numbers or of strings, without dtype=object."
            )
        arrays[name] = file[name]
    other_headers = {name: header for name, header in headers.items() if name not in arrays}

    step_count = len(np.atleast_1d(arrays["state"]))
    demos = Demos(
        state=arrays["state"],
        action=arrays.get("action", np.empty((step_count, 0))),
        episode_ends=arrays.get("episode_ends", np.array([step_count])),
    )
    if "action" in arrays and "episode_ends" not in arrays:
        _require_one_episode(file, other_headers, step_count)
    if prompt_name:
        demos = _with_prompts(demos, prompt_name, arrays[prompt_name].ravel())
    return _with_cameras(demos, path, other_headers, arrays.get("frame_steps"))


def _singular(name: str) -> str:
    return name.lower().rstrip("s")


def _check_array_names(headers: Mapping[str, ArrayHeader]) -> None:
    """Refuse a name that is wrong only in its case or its plural, and a missing `state`."""
    absent_by_singular = {_singular(name): name for name in KNOWN_ARRAYS if name not in headers}
    for name in headers:
        intended = absent_by_singular.get(_singular(name))
        if intended:
            raise InputError(f"the file has the array {name!r}, which must be named {intended!r}.")
    if "state" not in headers:
        raise InputError(
            f"the file lacks the array 'state'. It has {', '.join(headers) or 'none'}."
        )


def _find_prompt_array(headers: Mapping[str, ArrayHeader]) -> str | None:
    """Return the name of the array of instructions, if there is one."""
    if "prompt" in headers:
        return "prompt"
    text_names = [name for name, header in headers.items() if header.dtype.kind in "USO"]
    for name in INSTRUCTION_KEYS:
        if name in text_names:
            return name
    for name in text_names:
        if _singular(name) in INSTRUCTION_LIKE_NAMES:
            raise InputError(
                f"the file has the array {name!r}. If that holds the instructions, name it "
                "'prompt', with one string in all, one per episode or one per step."
            )
    return None


def _require_one_episode(
    file: Mapping[str, Array], headers: Mapping[str, ArrayHeader], step_count: int
) -> None:
    """Refuse a file with no `episode_ends` if another of its arrays marks several episodes."""
    for name, header in headers.items():
        kind = _singular(name)
        if header.dtype.hasobject or kind not in EPISODE_FLAGS + EPISODE_NUMBERS + EPISODE_EXTENTS:
            continue
        values = file[name].ravel()
        change_count = int(np.count_nonzero(values[1:] != values[:-1]))
        if len(values) != step_count:
            marks_several = kind in EPISODE_EXTENTS and len(values) > 1
        elif kind in EPISODE_NUMBERS:
            marks_several = change_count > 0
        else:  # within one episode a flag changes once: after its start, or at its end
            marks_several = change_count > 1
        if marks_several:
            raise InputError(
                f"the file lacks the array 'episode_ends', and its {name!r} marks several "
                "episodes. Add episode_ends, each one past an episode's last step, or save one "
                "file per episode."
            )


def _with_prompts(demos: Demos, name: str, texts: Array) -> Demos:
    """Add the instructions in the array `name`: one in all, one per episode or one per step."""
    episode_lengths = np.diff(demos.episode_ends, prepend=0)
    if texts.dtype.kind not in "US" or len(texts) not in (1, len(episode_lengths), len(demos)):
        raise InputError(f"{name} must be strings: one in all, one per episode or one per step.")
    prompts, prompt_ids = np.unique(texts, return_inverse=True)
    if texts.dtype.kind == "S":
        prompts = np.char.decode(prompts, "utf-8", "replace")
    if len(texts) == 1:
        prompt_ids = np.repeat(prompt_ids, len(demos))
    elif len(texts) == len(episode_lengths):
        prompt_ids = np.repeat(prompt_ids, episode_lengths)
    return dataclasses.replace(demos, prompts=prompts.tolist(), prompt_ids=prompt_ids)


def _with_cameras(
    demos: Demos, path: Path, headers: Mapping[str, ArrayHeader], frame_steps: Array | None
) -> Demos:
    """Add a frame reader for each of the arrays that is a camera, and list the others as unused."""
    steps = np.arange(len(demos)) if frame_steps is None else frame_steps.ravel()
    if not are_increasing_integers(steps, 0, len(demos) - 1):
        raise InputError(f"frame_steps must be increasing integers from 0 to {len(demos) - 1}.")
    steps = steps.astype(np.int64)
    cameras = {}
    for name, header in headers.items():
        has_color_axes = len(header.shape) >= COLOR_AXES
        if has_color_axes and header.shape[0] != len(steps):
            raise InputError(
                f"the camera {name!r} has {header.shape[0]} frames for {len(steps)} steps. If only "
                "some steps have a frame, list them in frame_steps."
            )
        if name != RECORDED_CHUNKS and header.may_hold_frames(len(steps)):
            cameras[name] = functools.partial(read_frames, path, name, steps)
    unused = tuple(name for name in headers if name not in cameras)
    return dataclasses.replace(demos, cameras=cameras, frame_steps=steps, unused=unused)
