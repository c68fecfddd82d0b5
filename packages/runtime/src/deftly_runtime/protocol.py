"""openpi's wire format: msgpack, with NumPy arrays as maps. Nothing in a message is ever executed."""

from typing import Any

import msgpack
import numpy as np

from deftly_runtime.errors import InputError, require

MAX_ITEMS = 200_000
"""The limit on values outside arrays. Each becomes a Python object, many times its size on the wire."""
# Request keys that only deftly's client sends.
FULL_HORIZON_KEY = "whole_horizon"
EMBED_INSTRUCTION_KEY = "read_instruction"
PROJECT_PLAN_KEY = "project_plan"


def _encode_numpy(value: Any) -> Any:
    require(isinstance(value, np.ndarray | np.generic), f"A {type(value).__name__} cannot be sent.")
    if isinstance(value, np.generic):
        return value.item()
    require(value.dtype.kind in "biufU", f"An array of {value.dtype} cannot be sent.")
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def pack_message(message: Any) -> bytes:
    return msgpack.packb(message, default=_encode_numpy)


def _decode_numpy(record: dict) -> Any:
    if b"__npgeneric__" in record:
        return record[b"data"]
    if b"__ndarray__" not in record:
        return record
    dtype = record[b"dtype"]
    is_numeric_or_text = isinstance(dtype, str) and len(dtype) < 12 and np.dtype(dtype).kind in "biufU"
    require(is_numeric_or_text, "An array has an invalid dtype.")
    return np.frombuffer(record[b"data"], dtype).reshape(record[b"shape"])


def unpack_message(message: bytes | str) -> dict[str, Any]:
    """Decode one websocket message. Anything but a msgpack map of bounded size raises `InputError`."""
    require(isinstance(message, bytes), "The message is a text frame. Send msgpack in a binary one.")
    item_count = 0

    def decode_container(container: Any) -> Any:
        nonlocal item_count
        item_count += len(container) + 1
        require(item_count <= MAX_ITEMS, f"The message has more than {MAX_ITEMS:,} values outside arrays.")
        return _decode_numpy(container) if isinstance(container, dict) else container

    try:
        record = msgpack.unpackb(
            message, object_hook=decode_container, list_hook=decode_container, max_array_len=MAX_ITEMS, max_map_len=4096
        )
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        raise InputError(f"The message is not msgpack with NumPy arrays: {error!r:.200}") from None
    require(isinstance(record, dict), "The message must be a map of observations.")
    return record
