"""Converts ROS messages to arrays."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from deftly.data.feature import decode_image
from deftly.specs import Array

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_METADATA_FIELDS = ("header", "layout", "covariance", "__msgtype__")
_ENCODINGS: dict[str, tuple[str, int, Any]] = {
    "rgb8": ("u1", 3, [0, 1, 2]),
    "bgr8": ("u1", 3, [2, 1, 0]),
    "rgba8": ("u1", 4, [0, 1, 2]),
    "bgra8": ("u1", 4, [2, 1, 0]),
    "mono8": ("u1", 1, [0, 0, 0]),
    "mono16": ("u2", 1, 0),
    "16UC1": ("u2", 1, 0),
    "32FC1": ("f4", 1, 0),
}
"""Each image encoding's dtype, its channel count, and the channels to keep."""


class NamedValues(NamedTuple):
    names: tuple[str, ...]
    values: Array


def convert_image(message: Any) -> Array:
    """Return RGB ``(H, W, 3)`` uint8, or a depth map ``(H, W)``. Raise `ValueError` for another encoding."""
    if not hasattr(message, "encoding"):
        if "compressedDepth" in message.format:
            raise ValueError("compressedDepth is not supported")
        return decode_image(message.data.tobytes())
    if message.encoding not in _ENCODINGS:
        raise ValueError(f"its encoding {message.encoding} is not one of {', '.join(_ENCODINGS)}")
    dtype, channel_count, channels = _ENCODINGS[message.encoding]
    rows = message.data.view((">" if message.is_bigendian else "<") + dtype).reshape(message.height, -1)
    return (
        rows[:, : message.width * channel_count].reshape(message.height, -1, channel_count)[..., channels].astype(dtype)
    )


def _iterate_numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.default is dataclasses.MISSING and not field.name.endswith(_METADATA_FIELDS):  # not a constant
                yield from _iterate_numbers(getattr(value, field.name), f"{name}.{field.name}".lstrip("."))
    elif isinstance(value, list | np.ndarray):
        for index, item in enumerate(value):
            yield from _iterate_numbers(item, f"{name}[{index}]")
    elif not isinstance(value, str):
        yield name, float(value)


def convert_vectors(message: Any) -> dict[str, NamedValues]:
    """Return the numbers of `message`, by the suffix of their key. A joint message's positions have no suffix."""
    if message.__msgtype__ == "sensor_msgs/msg/JointState":
        names = message.name
        arrays = {"": message.position, ".velocity": message.velocity, ".effort": message.effort}
    elif message.__msgtype__ == "trajectory_msgs/msg/JointTrajectory":
        if len(message.points) > 1:
            raise ValueError("a trajectory with several points is not one command per step")
        names = message.joint_names
        arrays = {"": message.points[0].positions} if message.points else {}
    else:
        numbers = dict(_iterate_numbers(message, ""))
        names = list(numbers)
        arrays = {"": np.array(list(numbers.values()))}
    return {
        suffix: NamedValues(tuple(names or map(str, range(len(values)))), values)
        for suffix, values in arrays.items()
        if len(values)
    }
