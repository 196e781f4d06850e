"""openpi's wire format: msgpack, with NumPy arrays and scalars as tagged maps."""

from typing import Any

import msgpack
import numpy as np

_DTYPE_KINDS = "biufSU"  # an object dtype would make NumPy read the peer's bytes as pointers


def encode_message(content: dict[str, Any]) -> bytes:
    return bytes(msgpack.packb(content, default=_encode_array))


def decode_message(data: bytes) -> dict[str, Any]:
    """Raises ValueError unless `data` is a map. Its arrays are read-only views."""
    try:
        content = msgpack.unpackb(data, object_hook=_decode_array)
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(f"invalid msgpack ({type(error).__name__}: {error})") from error
    if not isinstance(content, dict):
        raise ValueError(f"a {type(content).__name__} instead of a map")
    return content


def _encode_array(value: Any) -> dict[bytes, Any]:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"cannot encode a {type(value).__name__}; convert it to a NumPy array")
    dtype = _parse_dtype(value.dtype.str).str
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": dtype}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": dtype, b"shape": value.shape}


def _decode_array(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        dtype = _parse_dtype(fields[b"dtype"])
        return np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"])
    if b"__npgeneric__" in fields:
        dtype, value = _parse_dtype(fields[b"dtype"]), fields[b"data"]
        if dtype.kind == "S" and not isinstance(value, bytes):  # np.bytes_(n) allocates n bytes
            raise TypeError(f"a bytes scalar holds a {type(value).__name__}")
        return dtype.type(value)
    return fields


def _parse_dtype(name: Any) -> np.dtype[Any]:
    is_simple = isinstance(name, str) and name[1:2] in _DTYPE_KINDS and name[2:].isdecimal()
    if not is_simple:
        raise ValueError(f"the dtype {name!r} is not supported")
    return np.dtype(str(name))
