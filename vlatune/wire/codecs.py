"""Serialize messages with msgpack, in the three array formats that openpi and GR00T use.

Nothing here unpickles, so a message cannot run code. A decoded array holds only numbers or text,
and is a read-only view of the received bytes.
"""

import io
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np

from vlatune.arrays import Array
from vlatune.errors import InputError

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_ITEMS = 50_000  # the total over all the lists and maps in a message
SAFE_DTYPE = re.compile(r"[<>|=]?[biufUS]\d{1,6}")  # booleans, integers, floats and strings

# A codec converts an array to a map that msgpack can serialize.
Codec = Callable[[Array], Mapping[Any, Any]]


def openpi(array: Array) -> Mapping[Any, Any]:
    """Encode an array as openpi does."""
    return {
        b"__ndarray__": True,
        b"data": array.tobytes(),
        b"dtype": array.dtype.str,
        b"shape": array.shape,
    }


def npy(array: Array) -> Mapping[Any, Any]:
    """Encode an array as GR00T N1.5 and N1.6 do: as the bytes of a `.npy` file."""
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def msgpack_numpy(array: Array) -> Mapping[Any, Any]:
    """Encode an array as the msgpack-numpy package does. Later versions of GR00T use this."""
    return {
        b"nd": True,
        b"type": array.dtype.str,
        b"kind": b"",
        b"shape": array.shape,
        b"data": array.tobytes(),
    }


def pack(message: Any, codec: Codec = openpi) -> bytes:
    """Serialize `message`. Arrays are encoded by `codec`, and NumPy scalars as plain values."""

    def encode(value: Array | np.generic) -> Any:
        return value.item() if isinstance(value, np.generic) else codec(value)

    return msgpack.packb(message, default=encode)


def unpack(data: bytes) -> tuple[Any, Codec | None]:
    """Return the message in `data`, and the codec of its arrays, or None if it has no arrays.

    The bytes need not be trusted: anything malformed or too large raises an InputError.
    """
    decoder = _Decoder()
    try:
        message = msgpack.unpackb(
            data,
            object_hook=decoder.decode_map,
            list_hook=decoder.count_items,
            max_array_len=MAX_ITEMS,
            max_map_len=MAX_ITEMS,
            max_ext_len=0,
        )
    except Exception as error:  # msgpack's and NumPy's parsers raise many types on bad input
        cause = str(error) or type(error).__name__
        raise InputError(f"The message cannot be read: {cause!a:.200}.") from None
    return message, decoder.codec


class _Decoder:
    """The msgpack hooks for one message. They rebuild its arrays and limit its size."""

    def __init__(self) -> None:
        self.codec: Codec | None = None  # the format of the latest array
        self._item_count = 0

    def count_items(self, container: Any) -> Any:
        """Return a list or a map unchanged, after counting it and its items against MAX_ITEMS."""
        self._item_count += len(container) + 1
        if self._item_count > MAX_ITEMS:
            raise ValueError(f"it has over {MAX_ITEMS:,} items; send numbers as NumPy arrays")
        return container

    def decode_map(self, fields: dict[Any, Any]) -> Any:
        """Return the array or the scalar that `fields` encodes, or else the map itself."""
        self.count_items(fields)
        if b"__ndarray__" in fields:
            self.codec = openpi
            return _array_from_bytes(fields[b"data"], fields[b"dtype"], fields[b"shape"])
        if b"__npgeneric__" in fields:  # openpi's NumPy scalar
            return fields[b"data"]
        if "__ndarray_class__" in fields:
            self.codec = npy
            return _array_from_npy(fields["as_npy"])
        if b"nd" in fields:
            self.codec = msgpack_numpy
            return _array_from_bytes(fields[b"data"], fields[b"type"], fields.get(b"shape", ()))
        return fields


def _array_from_bytes(data: bytes, dtype: Any, shape: Any, order: Any = "C") -> Array:
    if not isinstance(dtype, str) or not SAFE_DTYPE.fullmatch(dtype):
        raise ValueError(f"an array must hold numbers or text, and not {dtype!r:.40}")
    return np.frombuffer(data, dtype).reshape(tuple(shape), order=order)


def _array_from_npy(data: bytes) -> Array:
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    return _array_from_bytes(data[file.tell() :], dtype.str, shape, "F" if is_fortran else "C")
