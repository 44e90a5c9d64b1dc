"""Finds the camera frames among the arrays of an `.npz` file, and reads them one at a time."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from vlatune.arrays import Array
from vlatune.data.images import SIGNATURES, decode_image
from vlatune.errors import InputError

READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
COLOR_AXES = 4  # [frames, height, width, channels]
GRAY_AXES = 3  # [frames, height, width]
# Unless it is uint8, a stack of smaller matrices is taken for something else, such as poses.
MIN_IMAGE_SIDE = 16


class ArrayHeader(NamedTuple):
    """What can be known about an array in an `.npz` file without loading or unpickling it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran_order: bool
    is_encoded: bool  # whether its data begins as a JPEG or PNG file does

    def may_hold_frames(self, frame_count: int) -> bool:
        """Return whether to take the array for a camera, even one that cannot be read.

        Such a camera is refused when it is asked for, so that it is never left out in silence.
        """
        if len(self.shape) >= COLOR_AXES:
            return True
        if self.dtype.hasobject:  # this is how NumPy saves a list of JPEGs of different lengths
            return self.shape[:1] == (frame_count,)
        if len(self.shape) == GRAY_AXES:
            return self.dtype == np.uint8 or min(self.shape[1:]) >= MIN_IMAGE_SIDE
        return self.is_encoded


def read_header(path: Path, name: str) -> ArrayHeader:
    """Return the header of the array `name`."""
    with _open_array(path, name) as (header, _):
        return header


def read_frames(path: Path, camera: str, frame_steps: Array, steps: Array) -> Iterator[Array]:
    """Yield a camera's frames at `steps` one at a time. `numpy.load` would read all of them.

    `frame_steps` lists the step of each frame in the array.
    """
    try:
        with _open_array(path, camera) as (header, file):
            _require_readable(header, len(frame_steps))
            data_offset = file.tell()
            frame_bytes = math.prod(header.shape[1:]) * header.dtype.itemsize
            for frame_index in np.searchsorted(frame_steps, steps).tolist():
                file.seek(data_offset + frame_index * frame_bytes)
                yield _to_rgb(file.read(frame_bytes), header)
    except READ_ERRORS as error:
        raise InputError(f"{path}: cannot read the camera {camera!r}: {error}") from None


def _require_readable(header: ArrayHeader, frame_count: int) -> None:
    """Raise a ValueError unless the array holds `frame_count` frames in a supported form."""
    is_pixels = header.dtype == np.uint8 and header.shape[3:] in ((), (1,), (3,))
    if header.dtype.hasobject:
        problem = (
            "it holds Python objects, which are never unpickled. Save JPEG frames as "
            "numpy.array(list_of_bytes), without dtype=object"
        )
    elif header.is_fortran_order or not (is_pixels or header.is_encoded):
        problem = (
            "the array must be uint8 RGB of shape [frames, H, W, 3] or gray of shape "
            f"[frames, H, W], in C order; it is {header.dtype} {list(header.shape)}"
        )
    elif header.shape[:1] != (frame_count,):
        problem = (
            f"its shape is {list(header.shape)}, and it needs one row for each of the "
            f"{frame_count} steps. If only some steps have a frame, list them in frame_steps"
        )
    else:
        return
    raise ValueError(f"{problem}. --camera names the arrays to use, or none.")


def _to_rgb(row: bytes, header: ArrayHeader) -> Array:
    """Convert one row of a camera's array to uint8 RGB [height, width, 3]."""
    if header.is_encoded:
        return decode_image(row)  # a decoder ignores the zeros that pad the row
    height, width = header.shape[1:3]
    pixels = np.frombuffer(row, np.uint8).reshape(height, width, -1)
    is_gray = pixels.shape[2] == 1
    return pixels.repeat(3, axis=2) if is_gray else pixels


@contextlib.contextmanager
def _open_array(path: Path, name: str) -> Iterator[tuple[ArrayHeader, IO[bytes]]]:
    """Open one array of an `.npz` file, which is a zip archive of `.npy` files.

    Yields the array's header, and its file, which is positioned at the first element.
    """
    with zipfile.ZipFile(path) as archive:
        if f"{name}.npy" not in archive.namelist():
            raise ValueError(f"{name} is not an array")
        with archive.open(f"{name}.npy") as file:
            np.lib.format.read_magic(file)
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            data_offset = file.tell()
            first_bytes = file.read(max(map(len, SIGNATURES)))
            file.seek(data_offset)
            holds_bytes = dtype.kind in "SV" or dtype == np.uint8
            header = ArrayHeader(
                shape=shape,
                dtype=dtype,
                is_fortran_order=is_fortran_order,
                is_encoded=(
                    holds_bytes and len(shape) < GRAY_AXES and first_bytes.startswith(SIGNATURES)
                ),
            )
            yield header, file
