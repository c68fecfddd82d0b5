"""Reads a depth camera's calibration. Every field of a camera file is either applied or rejected by name."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deftly.errors import InputError, require
from deftly.files import read_json
from deftly.geometry.cameras import Intrinsics
from deftly.grasping.fields import validate_fields
from deftly.specs import Array

ALIASES = {
    "fx": "fx",
    "fy": "fy",
    "cx": "cx ppx x_offset",
    "cy": "cy ppy y_offset",
    "K": "K k",
    "width": "width img_width image_width",
    "height": "height img_height image_height",
    "depth_scale": "depth_scale depth_units factor_depth",
    "R": "R r",
    "P": "P p",
    "binning_x": "binning_x",
    "binning_y": "binning_y",
}
"""The keys under which each numeric field is accepted."""
MATRIX_FIELDS = ("K", "R", "P")
METADATA_KEYS = "name camera_name serial serial_number frame_id header fps"
DISTORTION_KEYS = "D d coeffs distortion dist_coeffs distortion_coefficients k1 k2 k3 k4 k5 k6 p1 p2 skew"
PINHOLE_MODELS = {"", "none", "pinhole", "plumb_bob", "rational_polynomial", "radtan", "opencv"}
PINHOLE_MODELS |= {"brown_conrady", "inverse_brown_conrady", "modified_brown_conrady"}
"""Models that reduce to a pinhole when their coefficients are zero. Fisheye models do not."""
MIN_DEPTH_UNIT = 2e-5
MAX_DEPTH_UNIT = 5e-3
"""Meters per integer depth value. Within this range, the three conventions for `depth_scale` cannot be confused."""


@dataclass(frozen=True)
class Calibration:
    intrinsics: Intrinsics
    width: float | None = None
    """In pixels, as is `height`."""
    height: float | None = None
    depth_scale: float | None = None
    """The file's value, in any of the conventions of `resolve_depth_scale`."""

    def validate_resolution(self, height: int, width: int) -> None:
        """Raise `InputError` unless the calibration is for an image of this size, in pixels."""
        for key, declared, actual in (("width", self.width, width), ("height", self.height, height)):
            require(
                declared in (None, actual),
                f"The camera file's {key} is {declared or 0:g}, but the depth image is {width}×{height} pixels. "
                "Pass the intrinsics for this resolution.",
            )
        cx, cy = self.intrinsics[2:]
        require(
            0.3 * width < cx < 0.7 * width and 0.3 * height < cy < 0.7 * height,
            f"The principal point ({cx:g}, {cy:g}) is far from the center of {width}×{height} pixels. "
            "Are the intrinsics for this resolution?",
        )

    def resolve_depth_scale(self, is_integer: bool, explicit_scale: float | None) -> float:
        """Return the meters per depth value.

        A file's `depth_scale` may be meters per value (RealSense: 0.001), millimeters per value (BOP: 1.0),
        or values per metre (Open3D: 1000).

        Args:
            is_integer: Whether the depth image has an integer type.
            explicit_scale: Meters per depth value from --depth-scale or --units, or None.

        Raises:
            InputError: The file's scale is ambiguous without `explicit_scale`, or contradicts it.
        """
        file_scale = self.depth_scale
        if file_scale is None:
            return explicit_scale or (0.001 if is_integer else 1.0)
        if not is_integer:
            require(
                explicit_scale or file_scale == 1,
                f"The camera file has depth_scale {file_scale:g}, but the depth image has a float dtype and may be "
                "scaled already. Pass --depth-scale METERS: 1 if its values are meters.",
            )
            return explicit_scale or 1.0
        candidates = (file_scale, file_scale / 1000, 1 / file_scale)
        scales = [scale for scale in candidates if MIN_DEPTH_UNIT <= scale <= MAX_DEPTH_UNIT]
        if explicit_scale is None:
            require(
                scales,
                f"The unit of the camera file's depth_scale {file_scale:g} is ambiguous. Pass --depth-scale METERS.",
            )
            return scales[0]
        require(
            np.allclose(scales, explicit_scale, rtol=1e-4, atol=0),
            f"The camera file's depth_scale {file_scale:g} contradicts the {explicit_scale:g} m per value of "
            "--depth-scale or --units. Remove one of them.",
        )
        return explicit_scale


def read_calibration(source: Any) -> Calibration:
    """Read four numbers, the text FX,FY,CX,CY, a 3×3 matrix, or a camera file's mapping or JSON path. In pixels."""
    if isinstance(source, str | os.PathLike):
        is_file = str(source).lower().endswith(".json")
        source = read_json(Path(source).expanduser()) if is_file else str(source).split(",")
    try:
        if isinstance(source, dict):
            calibration = _parse_fields(source)
        else:
            values = np.asarray(source, np.float64).ravel()
            calibration = Calibration(_parse_matrix(values) if len(values) == 9 else Intrinsics(*values.tolist()))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError):
        raise InputError("Pass --intrinsics as FX,FY,CX,CY, or as a JSON file with fx, fy, cx and cy, or K.") from None
    intrinsics = calibration.intrinsics
    require(
        np.isfinite(intrinsics).all() and min(intrinsics) > 0,
        f"The intrinsics must be positive, not {tuple(intrinsics)}.",
    )
    return calibration


def _parse_matrix(values: Array) -> Intrinsics:
    """Return the intrinsics of a row-major camera matrix ``(9,)``."""
    require(
        len(values) == 9 and np.allclose(values[[1, 3, 6, 7, 8]], [0, 0, 0, 0, 1]),
        f"K must be [fx, 0, cx, 0, fy, cy, 0, 0, 1], row-major and without skew, not {values.tolist()!s:.120}.",
    )
    return Intrinsics(*values[[0, 4, 2, 5]].tolist())


def _merge_aliases(fields: dict[str, Any]) -> dict[str, Array]:
    """Return each numeric field as a flat array, under its name in `ALIASES`."""
    merged: dict[str, Array] = {}
    for name, aliases in ALIASES.items():
        for key in (key for key in aliases.split() if fields.get(key) is not None):
            try:
                values = np.asarray(fields[key], np.float64).ravel()
            except (ValueError, TypeError, OverflowError):
                raise InputError(f"The camera file's {key} must be numeric, not {fields[key]!r:.80}.") from None
            require(np.isfinite(values).all(), f"The camera file's {key} must be finite.")
            require(name in MATRIX_FIELDS or len(values) == 1, f"The camera file's {key} must be one number.")
            require(
                np.array_equal(merged.setdefault(name, values), values),
                f"The camera file has different values for {name} under the keys {aliases.replace(' ', ', ')}.",
            )
    return merged


def _parse_fields(fields: dict[str, Any]) -> Calibration:
    fields = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in fields.items()}
    supported = " ".join([*ALIASES.values(), "model distortion_model roi", METADATA_KEYS])
    hint = "Undistort the depth image, and pass the intrinsics of the result."
    validate_fields(fields, "The camera file", supported, DISTORTION_KEYS, hint)
    validate_fields(fields.get("roi"), "The camera file's roi", "", "x_offset y_offset height width do_rectify")
    for key in ("model", "distortion_model"):
        model = str(fields.get(key) or "").lower().removeprefix("distortion.").replace(" ", "_")
        require(model in PINHOLE_MODELS, f"The camera file's {key} {model!r} is not a pinhole model. {hint}")
    values = _merge_aliases(fields)
    scalars = {name: value.item() for name, value in values.items() if name not in MATRIX_FIELDS}
    intrinsics = (
        _parse_matrix(values["K"]) if "K" in values else Intrinsics(*(scalars[key] for key in Intrinsics._fields))
    )
    for key, value in zip(Intrinsics._fields, intrinsics, strict=True):
        require(np.isclose(scalars.get(key, value), value), f"The camera file's {key} differs from its K.")
    fx, fy, cx, cy = intrinsics
    for key, expected in (("R", np.eye(3).ravel()), ("P", np.array([fx, 0, cx, 0, 0, fy, cy, 0, 0, 0, 1, 0]))):
        matrix = values.get(key, expected)  # ROS leaves both zero when they are unset
        require(
            not matrix.any() or (matrix.shape == expected.shape and np.allclose(matrix, expected)),
            f"The camera file's {key} describes a rectified image that differs from K's. "
            "Pass only the intrinsics of the depth image.",
        )
    for key in ("binning_x", "binning_y"):
        require(scalars.get(key, 0) in (0, 1), f"The camera file sets {key}. Pass the intrinsics of the binned image.")
    require(scalars.get("depth_scale", 1) > 0, "The camera file's depth_scale must be positive.")
    return Calibration(intrinsics, scalars.get("width"), scalars.get("height"), scalars.get("depth_scale"))
