"""Loads a point cloud, a mesh or a depth image as points in meters."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from numpy.typing import ArrayLike

from deftly.errors import require, require_choice, require_range
from deftly.files import StrPath
from deftly.geometry.cameras import Intrinsics, depth_to_cloud
from deftly.geometry.mesh_io import MESH_SUFFIXES, read_geometry
from deftly.grasping import views
from deftly.grasping.camera_files import read_calibration
from deftly.grasping.file_io import IMAGE_SUFFIXES, read_array, read_pcd
from deftly.grasping.grasper import validate_point_count, validate_points
from deftly.grasping.scenes import remove_flying_pixels
from deftly.specs import Array

METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001}
MAX_PIXELS = 4096 * 4096
MAX_SCENE_POINTS = 400_000
MAX_MEDIAN_DISTANCE = 15.0
Source = StrPath | ArrayLike


@dataclass(frozen=True)
class SceneObservation:
    points: Array
    """``(N, 3)`` in meters. For a depth image, in the camera frame."""
    is_mesh: bool = False
    intrinsics: Intrinsics | None = None
    valid_pixels: Array | None = None
    """``(H, W)``: true at the pixels that `points` came from, in row-major order."""
    labels: Array | None = None
    """``(N,)``: each point's value in the user's mask."""
    rgb_image: Array | None = None


def _read_source(source: Source) -> Any:
    if not isinstance(source, str | Path):
        return np.asarray(source)
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    require_choice("file extension", suffix, (".pcd", ".npy", *MESH_SUFFIXES, *IMAGE_SUFFIXES))
    if suffix == ".pcd":
        return read_pcd(path)
    return read_geometry(path) if suffix in MESH_SUFFIXES else read_array(path)


def load_observation(
    source: Source,
    intrinsics: Any,
    mask: Source | None,
    rgb_image: Source | None,
    units: str | None,
    max_points: int = MAX_SCENE_POINTS,
    depth_scale: float | None = None,
) -> SceneObservation:
    """Load `source` as points in meters. A point cloud is subsampled to `max_points`.

    `depth_scale` is the meters per depth value. Without it, `units` or a scale in the camera file, integer depths are
    millimeters, and all other input is meters.
    """
    if depth_scale is not None:
        require_range("depth_scale, in meters per depth value,", depth_scale, 1e-6, 1)
        require(units is None, "Pass --depth-scale or --units, not both.")
        require(intrinsics is not None, "--depth-scale requires a depth image and its --intrinsics.")
    require_choice("unit", units or "m", METERS_PER_UNIT)
    values = _read_source(source)
    if intrinsics is None:
        require(
            mask is None and rgb_image is None, "--mask and --rgb-image require a depth image and its --intrinsics."
        )
        is_mesh = isinstance(values, trimesh.Trimesh)
        values = views.sample_surface(values.triangles, 8000, np.random.default_rng(0))[0] if is_mesh else values
        is_cloud = values.ndim >= 2 and values.shape[-1] in (3, 4, 6) and values.dtype != np.uint8
        require(
            is_cloud,
            f"The input has the shape {values.shape}. A point cloud is (N, 3), and a depth image needs --intrinsics.",
        )
        points = validate_points(values[..., :3].reshape(-1, 3)) * METERS_PER_UNIT[units or "m"]
        points = points[np.random.default_rng(0).choice(len(points), min(len(points), max_points), replace=False)]
        _validate_distances(np.abs(points - np.median(points, 0)) * 10 if len(points) else points)
        return SceneObservation(points, is_mesh)
    calibration = read_calibration(intrinsics)
    depth = np.squeeze(values)
    require(depth.ndim == 2 and depth.dtype != np.uint8, "A depth image must have one 16-bit or float channel.")
    require(depth.size <= MAX_PIXELS, "The depth image is larger than 4096×4096.")
    calibration.validate_resolution(*depth.shape)
    scale = calibration.resolve_depth_scale(depth.dtype.kind != "f", METERS_PER_UNIT[units] if units else depth_scale)
    depth = np.nan_to_num(depth.astype(np.float32), posinf=0, neginf=0) * scale
    _validate_distances(depth[depth > 0])
    depth = remove_flying_pixels(depth, calibration.intrinsics.fx)
    valid_pixels = depth > 0
    labels, colors = (None if image is None else _read_source(image) for image in (mask, rgb_image))
    for name, image in (("mask", labels), ("RGB image", colors)):
        shape = depth.shape if image is None else image.shape[:2]
        require(shape == depth.shape, f"The {name} has the shape {shape}, but the depth image has {depth.shape}.")
    if labels is not None:
        labels = _encode_labels(np.atleast_3d(labels)[valid_pixels][:, :3])
    if colors is not None:
        require(
            colors.ndim == 3 and colors.shape[2] >= 3 and colors.dtype == np.uint8, "--rgb-image must be 8-bit RGB."
        )
        colors = colors[..., :3]
    _validate_distances(depth[valid_pixels])
    points = depth_to_cloud(depth, calibration.intrinsics).astype(np.float64)
    return SceneObservation(points, False, calibration.intrinsics, valid_pixels, labels, colors)


def _encode_labels(channels: Array) -> Array:
    """Return ``(N,)`` integer labels for mask pixels ``(N, C)``, equal only where the pixels are."""
    require(
        (np.abs(channels.astype(np.float64)) < 2**53).all() and (channels % 1 == 0).all(),
        "The mask must contain integers: 0 for the background, and one value or color for each object.",
    )
    values = channels.astype(np.int64)
    if (values == values[:, :1]).all():
        return values[:, 0]
    require(((values >= 0) & (values < 256)).all(), "A color mask must have 8 bits per channel.")
    return values @ 256 ** np.arange(values.shape[1])


def _validate_distances(distances: Array) -> None:
    """Raise `InputError` if `distances`, with one row per point, are too few or too large to be in meters."""
    validate_point_count(len(distances))
    require(
        np.median(distances) < MAX_MEDIAN_DISTANCE,
        "The input is too large to be in meters. For millimeters, pass --units mm; "
        "for other depth units, --depth-scale.",
    )
