"""Parses ROS messages from YAML, and refuses by name every field that the caller does not handle."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from deftly.errors import InputError, require
from deftly.files import StrPath
from deftly.grasping.fields import validate_fields
from deftly.planning import scenes
from deftly.specs import Array

MAX_BYTES = 20_000_000
MAX_DEPTH = 40
MAX_VALUES = 5_000_000
COMPLEXITY_ERROR = f"The YAML exceeds {MAX_DEPTH} levels of nesting or {MAX_VALUES:,} values."
Message = dict[str, Any]


class _UniqueKeyLoader(yaml.CSafeLoader):
    """Rejects duplicate keys: PyYAML keeps only the last value, which could drop obstacles."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"a key is repeated in the map at line {node.start_mark.line + 1}")
        return super().construct_mapping(node, deep)


def _validate_complexity(content: bytes) -> None:
    """Deep nesting would overflow libyaml's stack, and a few aliases can expand to any number of values."""
    value_count = 0.0
    anchor_sizes: dict[str | None, float] = {}
    stack: list[tuple[str | None, float]] = []
    for event in yaml.parse(content, _UniqueKeyLoader):
        value_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = np.inf
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = stack.pop()
            anchor_sizes[anchor] = value_count - start_count
        require(len(stack) <= MAX_DEPTH and value_count <= MAX_VALUES, COMPLEXITY_ERROR)


def read_message(path: StrPath, message_type: str) -> Message:
    """Return the one YAML mapping in the file at `path`."""
    file = Path(path).expanduser()
    require(file.stat().st_size <= MAX_BYTES, f"{file} is larger than {MAX_BYTES // 10**6} MB.")
    with locate_errors(path, message_type):
        _validate_complexity(content := file.read_bytes())
        documents = [document for document in yaml.load_all(content, _UniqueKeyLoader) if document is not None]
        require(
            len(documents) == 1 and isinstance(documents[0], dict),
            f"The file must contain exactly one MoveIt {message_type}.",
        )
    return documents[0]


@contextmanager
def locate_errors(path: StrPath, message_type: str) -> Iterator[None]:
    """Convert a parsing error in the block into an `InputError` that names `path`."""
    try:
        yield
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} is an incomplete MoveIt {message_type}: {error} is missing.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"{path} does not have the structure of a MoveIt {message_type}: {error}") from None


def parse_vector(value: Any, axes: str, label: str) -> Array:
    """Return ``(len(axes),)`` finite numbers from a list, or from a mapping whose keys are the letters of `axes`."""
    if isinstance(value, dict):
        validate_fields(value, label, " ".join(axes))
        value = [value[axis] for axis in axes]
    return scenes.parse_numbers(value, len(axes), label)


def parse_pose(message: Message | None, label: str) -> Array:
    """Return the ``(4, 4)`` matrix of a Pose or a Transform, in meters. As in MoveIt, a zero quaternion is unset."""
    is_transform = bool({"translation", "rotation"} & set(message or ()))
    position_key, orientation_key = ("translation", "rotation") if is_transform else ("position", "orientation")
    fields = validate_fields(message, f"The pose of {label}", f"{position_key} {orientation_key}")
    position = parse_vector(fields.get(position_key) or scenes.ORIGIN, "xyz", f"The position of {label}")
    orientation = parse_vector(
        fields.get(orientation_key) or scenes.IDENTITY_QUATERNION, "xyzw", f"The orientation of {label}"
    )
    return scenes.build_pose(position, orientation if orientation.any() else scenes.IDENTITY_QUATERNION, label)


def parse_frame_id(message: Message, label: str) -> str:
    """Return `header.frame_id` of a stamped message without tf's leading slash, or an empty string."""
    header = validate_fields(message.get("header"), f"The header of {label}", "frame_id stamp seq")
    return str(header.get("frame_id") or "").removeprefix("/")


def get_frame_pose(message: Message, frames: dict[str, Array], label: str) -> Array:
    """Return the ``(4, 4)`` entry of `frames` for a stamped message's frame."""
    name = parse_frame_id(message, label)
    require(name in frames, f"The header of {label} names the frame {name!r}, which is not in fixed_frame_transforms.")
    return frames[name]


def parse_joint_values(names: list[str], values: list[Any], label: str) -> dict[str, float]:
    """Return joint positions by name, in radians or meters."""
    require(
        len(set(names)) == len(names) == len(values), f"{label} needs one value for each joint, and each joint once."
    )
    return dict(zip(names, scenes.parse_numbers(values, len(names), label).tolist(), strict=True))


def parse_scaling_factor(message: Message, key: str) -> float | None:
    """Return the fraction of the joint limits that `key` gives, or None if it is absent or 0."""
    factor = float(message.get(key) or 0)
    require(factor == 0 or 0.001 <= factor <= 1, f"{key} must be between 0.001 and 1, or 0 for unset, not {factor}.")
    return factor or None
