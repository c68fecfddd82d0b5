"""Statistics of a policy's training data, which the guard and the dry run use as their reference."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deftly_runtime import schema
from deftly_runtime.migrations import migrate_statistics_v1
from deftly_runtime.schema import decode_choice, decode_float, decode_integer, decode_list, decode_string
from deftly_runtime.specs import Array

THUMBNAIL_SIZE = 8
_ROTATION_SIZES = {"radians": 1, "degrees": 1, "rotvec": 3, "quaternion": 4}


@dataclass(frozen=True)
class FeatureRange:
    """The range of one flattened vector observation."""

    low: list[float]
    high: list[float]
    min_norm: float = 0.0
    names: list[str] | None = None
    start_low: list[float] | None = None
    """With `start_high`, the range of the episodes' first frames."""
    start_high: list[float] | None = None


@dataclass(frozen=True)
class DatasetStatistics:
    """The first five fields have one entry per action dimension, in that dimension's unit."""

    low: list[float]
    high: list[float]
    max_step: list[float]
    """The largest change between consecutive actions."""
    max_tracking_error: list[float]
    """The largest distance between a command and the measured position."""
    measured_by: list[tuple[str, int] | None]
    """The observation key and flat index that measure the same quantity."""
    vectors: dict[str, FeatureRange]
    rotation_dims: list[tuple[str, list[int]]] = field(default_factory=list)
    """The representation (radians, degrees, quaternion or rotvec) and dimensions of each non-unique rotation."""
    thumbnails: dict[str, list[list[float]]] = field(default_factory=dict)
    """For each camera, the flattened `compute_thumbnail` of a few episodes' first frames."""
    instructions: list[str] = field(default_factory=list)
    arcs: list[tuple[int, float, float]] = field(default_factory=list)
    """For each wrapping angle: its dimension, and the start and end of its range in unwrapped coordinates."""

    def to_dict(self) -> dict[str, Any]:
        """Return JSON in format version 2."""
        return {
            "version": schema.VERSION,
            "low": self.low,
            "high": self.high,
            "max_step": self.max_step,
            "max_tracking_error": self.max_tracking_error,
            "measured_by": [source and list(source) for source in self.measured_by],
            "vectors": {key: _encode_range(feature) for key, feature in self.vectors.items()},
            "rotation_dims": [[representation, list(dims)] for representation, dims in self.rotation_dims],
            "thumbnails": self.thumbnails,
            "instructions": self.instructions,
            "arcs": [list(arc) for arc in self.arcs],
        }

    @classmethod
    def from_dict(cls, value: Any) -> "DatasetStatistics":
        """Decode JSON in format version 1 or 2.

        Raises:
            InputError: `value` is malformed, has an unknown key, or has a later version.
        """
        with schema.report_format_errors("dataset statistics"):
            version = schema.decode_type(value, dict).get("version", 1)
            schema.require_version("dataset statistics", version)
            return _decode_statistics(migrate_statistics_v1(value) if version == 1 else value)


def _encode_range(feature: FeatureRange) -> dict[str, Any]:
    return {
        "low": feature.low,
        "high": feature.high,
        "min_norm": feature.min_norm,
        "names": feature.names,
        "start_low": feature.start_low,
        "start_high": feature.start_high,
    }


def _decode_range(record: Any) -> FeatureRange:
    low = decode_list(record["low"], decode_float)
    feature = FeatureRange(
        low=low,
        high=decode_list(record["high"], decode_float, len(low)),
        min_norm=decode_float(record["min_norm"]),
        names=None if record["names"] is None else decode_list(record["names"], decode_string),
        start_low=None if record["start_low"] is None else decode_list(record["start_low"], decode_float, len(low)),
        start_high=None if record["start_high"] is None else decode_list(record["start_high"], decode_float, len(low)),
    )
    schema.reject_unknown_keys(record, _encode_range(feature))
    return feature


def _decode_statistics(record: Any) -> DatasetStatistics:
    action_dim = len(record["low"])
    vectors = {key: _decode_range(feature) for key, feature in record["vectors"].items()}

    def decode_dim(dim: Any) -> int:
        return decode_integer(dim, stop=action_dim)

    def decode_source(source: Any) -> tuple[str, int] | None:
        if source is None:
            return None
        key, index = source
        return decode_string(key), decode_integer(index, stop=len(vectors[key].low) if key in vectors else np.inf)

    def decode_rotation(rotation: Any) -> tuple[str, list[int]]:
        representation, dims = rotation
        size = _ROTATION_SIZES[decode_choice(representation, _ROTATION_SIZES)]
        return representation, decode_list(dims, decode_dim, size)

    def decode_thumbnail(pixels: Any) -> list[float]:
        return decode_list(pixels, decode_float, 3 * THUMBNAIL_SIZE**2)

    def decode_arc(arc: Any) -> tuple[int, float, float]:
        dim, start, end = arc
        return decode_dim(dim), decode_float(start), decode_float(end)

    statistics = DatasetStatistics(
        low=decode_list(record["low"], decode_float),
        high=decode_list(record["high"], decode_float, action_dim),
        max_step=decode_list(record["max_step"], decode_float, action_dim),
        max_tracking_error=decode_list(record["max_tracking_error"], decode_float, action_dim),
        measured_by=decode_list(record["measured_by"], decode_source, action_dim),
        vectors=vectors,
        rotation_dims=decode_list(record["rotation_dims"], decode_rotation),
        thumbnails={key: decode_list(images, decode_thumbnail) for key, images in record["thumbnails"].items()},
        instructions=decode_list(record["instructions"], decode_string),
        arcs=decode_list(record["arcs"], decode_arc),
    )
    schema.reject_unknown_keys(record, statistics.to_dict())
    return statistics


def compute_thumbnail(image: Array) -> Array:
    """Downsample `image` ``(H, W, 3)`` to the mean colors of an 8×8 grid, ``(8, 8, 3)``."""
    rows, columns = (np.linspace(0, side - 1, 8 * THUMBNAIL_SIZE).round().astype(int) for side in image.shape[:2])
    return image[np.ix_(rows, columns)].reshape(THUMBNAIL_SIZE, 8, THUMBNAIL_SIZE, 8, 3).mean((1, 3))
