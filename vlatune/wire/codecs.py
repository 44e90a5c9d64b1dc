"""msgpack with NumPy arrays, in the three dialects that openpi's and GR00T's clients speak.

Nothing here can unpickle: an array is only ever numbers or text, laid over the bytes that came.
"""

import io
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np

from vlatune.errors import InputError
from vlatune.spec import Array

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_ITEMS = 50_000  # in all of a message's lists and maps
PLAIN_TYPE = re.compile(r"[<>|=]?[biufUS]\d{1,6}")

Codec = Callable[[Array], Mapping[Any, Any]]


def openpi(array: Array) -> Mapping[Any, Any]:
    data, dtype = array.tobytes(), array.dtype.str
    return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": array.shape}


def npy(array: Array) -> Mapping[Any, Any]:
    """GR00T N1.5's and N1.6's."""
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def msgpack_numpy(array: Array) -> Mapping[Any, Any]:
    """Later GR00T's."""
    data, dtype = array.tobytes(), array.dtype.str
    return {b"nd": True, b"type": dtype, b"kind": b"", b"shape": array.shape, b"data": data}


def pack(message: Any, codec: Codec = openpi) -> bytes:
    def plain(value: Array | np.generic) -> Any:
        return value.item() if isinstance(value, np.generic) else codec(value)

    return msgpack.packb(message, default=plain)


def unpack(data: bytes) -> tuple[Any, Codec | None]:
    """The message, and the dialect of its arrays if it has any."""
    items, codec = 0, None

    def counted(container: Any) -> Any:
        nonlocal items
        if (items := items + len(container) + 1) > MAX_ITEMS:
            raise ValueError(f"it has over {MAX_ITEMS:,} items; send numbers as NumPy arrays")
        return container

    def revived(fields: dict[Any, Any]) -> Any:
        nonlocal codec
        if b"__ndarray__" in counted(fields):
            codec = openpi
            return _array(fields[b"data"], fields[b"dtype"], fields[b"shape"])
        if b"__npgeneric__" in fields:
            return fields[b"data"]
        if "__ndarray_class__" in fields:
            codec = npy
            return _from_npy(fields["as_npy"])
        if b"nd" in fields:
            codec = msgpack_numpy
            return _array(fields[b"data"], fields[b"type"], fields.get(b"shape", ()))
        return fields

    try:
        limits = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_ITEMS, "max_ext_len": 0}
        return msgpack.unpackb(data, object_hook=revived, list_hook=counted, **limits), codec
    except Exception as error:  # any bytes at all may come, and NumPy's parsers raise many kinds
        cause = str(error) or type(error).__name__
        raise InputError(f"The message cannot be read: {cause!a:.200}.") from None


def _array(data: bytes, dtype: Any, shape: Any, order: Any = "C") -> Array:
    if not isinstance(dtype, str) or not PLAIN_TYPE.fullmatch(dtype):
        raise ValueError(f"an array must hold numbers or text, and not {dtype!r:.40}")
    return np.frombuffer(data, dtype).reshape(tuple(shape), order=order)


def _from_npy(data: bytes) -> Array:
    np.lib.format.read_magic(file := io.BytesIO(data))
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    return _array(data[file.tell() :], dtype.str, shape, "F" if is_fortran else "C")
