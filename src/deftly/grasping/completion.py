"""Shape completion from one depth view, and next-best-view selection. Lengths are in meters."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import binary_erosion, map_coordinates
from scipy.spatial import KDTree

from deftly.errors import NonFiniteError, require, require_range
from deftly.files import StrPath
from deftly.grasping.clouds import compute_cell_keys, compute_voxels
from deftly.grasping.grasper import preprocess_object_points
from deftly.grasping.height_map import HeightMap, ThicknessModel
from deftly.runs.checkpoint import load_weights
from deftly.runs.directory import RunDirectory
from deftly.specs import Array

RUN_KIND = "completer"
MIN_VOXEL_SIZE = 0.003
"""The spacing of added points. It is larger for an object that would span more than `MAX_VOXELS_PER_AXIS`."""
MAX_VOXELS_PER_AXIS = 128
BASE_UNCERTAINTY = 0.003
"""Added to the standard deviation of each unobserved point when candidate views are scored."""


@dataclass(frozen=True)
class Completion:
    """A completed object, in meters in the frame of the input points."""

    points: Array
    """``(N, 3)``: the observed points, unchanged, followed by the added points."""
    observed: Array
    """``(N,)``: true for input points."""
    uncertainty: Array
    """``(N,)``: 0 if observed, else the standard deviation over samples of the object's thickness at that point."""
    sight: Array
    """``(3,)``: the camera's unit viewing direction."""
    next_view: Array
    """``(3,)``: the unit direction from the object to the camera position that observes the most uncertainty."""


def compute_sphere_directions(count: int) -> Array:
    """Return ``(count, 3)`` unit vectors on a Fibonacci lattice."""
    z = 1 - (2 * np.arange(count) + 1) / count
    azimuth = np.arange(count) * np.pi * (3 - 5**0.5)
    return np.c_[np.sqrt(1 - z[:, None] ** 2) * np.c_[np.cos(azimuth), np.sin(azimuth)], z]


def _compute_pixel_indices(points: Array, direction: Array, pixel_size: float) -> Array:
    """Return each point's index among the occupied pixels of an orthographic projection along `direction`."""
    image_axes = np.linalg.svd(direction[None])[2][1:]
    return np.unique(compute_cell_keys(points @ image_axes.T, pixel_size), return_inverse=True)[1]


def _compute_visibility(points: Array, camera_direction: Array, voxel_size: float) -> Array:
    pixel_indices = _compute_pixel_indices(points, camera_direction, 1.5 * voxel_size)
    heights = points @ camera_direction
    max_heights = np.full(len(points), -np.inf)
    np.maximum.at(max_heights, pixel_indices, heights)
    return heights > max_heights[pixel_indices] - 3 * voxel_size


def estimate_view_direction(points: Array) -> Array:
    """Return the direction of largest projected area, signed so that `points` are convex toward the camera."""
    centered = points - points.mean(0)
    pixel_size = float(np.median(KDTree(centered).query(centered[:400], [5])[0]))
    candidates = compute_sphere_directions(400)[:200]
    areas = np.array([_compute_pixel_indices(centered, candidate, pixel_size).max() for candidate in candidates])
    best = candidates[np.argsort(-areas)[:5]]
    direction = (best * np.sign(best @ best[0])[:, None]).mean(0)
    direction = direction / np.linalg.norm(direction)
    depth = centered @ direction
    return direction if depth @ ((centered**2).sum(1) - depth**2) > 0 else -direction


def _extract_occluded_surface(
    height_map: HeightMap, points: Array, thickness: Array, thickness_std: Array
) -> tuple[Array, Array, float]:
    """Return the unobserved boundary voxels of the solid behind `points`, their uncertainty, and the voxel size."""
    local_points = points @ height_map.axes
    depth_extent = np.ptp(local_points[:, 2]) + thickness.max()
    voxel_size = max(MIN_VOXEL_SIZE, height_map.extent.max() / MAX_VOXELS_PER_AXIS, depth_extent / MAX_VOXELS_PER_AXIS)
    grid_shape = np.maximum(np.rint(height_map.extent / voxel_size).astype(int), 1)
    grid_xy = height_map.origin + (np.indices(grid_shape).transpose(1, 2, 0) + 0.5) / grid_shape * height_map.extent
    distances, neighbor_indices = KDTree(local_points[:, :2]).query(grid_xy, 3)
    front_depth = np.median(local_points[neighbor_indices, 2], -1)
    grid_thickness, grid_std = (
        map_coordinates(image, height_map.to_pixels(grid_xy).transpose(2, 0, 1), order=1, mode="nearest")
        for image in (thickness, thickness_std)
    )
    back_depth = front_depth + grid_thickness
    grid_z = np.arange(front_depth.min(), back_depth.max() + voxel_size, voxel_size)
    occupancy = (grid_z > front_depth[..., None] - voxel_size / 2) & (grid_z < back_depth[..., None] + voxel_size / 2)
    occupancy &= distances[..., :1] < 0.8 * height_map.spacing
    rows, columns, layers = np.nonzero(occupancy & ~binary_erosion(occupancy))
    boundary = np.c_[grid_xy[rows, columns], grid_z[layers]]
    is_unobserved = KDTree(local_points).query(boundary)[0] > 1.2 * max(voxel_size, height_map.spacing)
    return boundary[is_unobserved] @ height_map.axes.T, grid_std[rows, columns][is_unobserved], voxel_size


class Completer:
    """Predicts the occluded surface of an object from one depth view."""

    def __init__(self, model: ThicknessModel) -> None:
        self.model = model.eval().requires_grad_(False)

    @classmethod
    def pretrained(cls) -> Self:
        """Load the packaged weights, which were trained on procedural objects only."""
        return cls.load(Path(__file__).with_name("completer"))

    @classmethod
    def load(cls, run: StrPath) -> Self:
        """Load a trained completer.

        Args:
            run: A run directory from `train_completer`.

        Raises:
            InputError: `run` is not a finished completer run.
        """
        directory = RunDirectory(run)
        directory.read_finished_model(RUN_KIND)
        model = ThicknessModel()
        load_weights(directory.weights, model)
        return cls(model)

    def complete(
        self,
        points: ArrayLike,
        camera: ArrayLike | None = None,
        *,
        samples: int = 8,
        floor: tuple[Array, Array] | None = None,
        seed: int = 0,
    ) -> Completion:
        """Complete one object from one view.

        Args:
            points: ``(N, 3)`` in meters, in any frame.
            camera: The camera position ``(3,)`` in that frame. If None, the viewing direction is estimated.
            samples: The number of thickness maps to sample, from 2 to 256. The result is their median.
            floor: A point on the support plane and its upward unit normal. Added points and the next view are above it.
            seed: Seeds the sampling noise.

        Returns:
            The observed and added points, their uncertainty, and the next best view.

        Raises:
            InputError: `points` are not one object in meters, or `camera` is inside the object.
            NonFiniteError: The model's output is not finite.
        """
        require_range("samples", samples, 2, 256)
        require_range("seed", seed, 0, 2**32 - 1)
        observed_points = np.asarray(points)
        inliers = np.random.default_rng(0).permutation(preprocess_object_points(points))
        is_valid = np.isfinite(observed_points).all(1) & observed_points.any(1)
        observed_points = observed_points[is_valid].astype(np.float64)
        if camera is None:
            view_direction = estimate_view_direction(inliers[:4000])
        else:
            offset = inliers.mean(0) - np.asarray(camera, np.float64).reshape(-1)[:3]
            is_outside = np.isfinite(offset).all() and np.linalg.norm(offset) > inliers.std(0).max()
            require(is_outside, "camera must be three finite numbers, outside the object, in the frame of its points.")
            view_direction = offset / np.linalg.norm(offset)
        height_map = HeightMap.from_points(inliers, view_direction)
        thickness = height_map.decode_thickness(self.model.sample_thickness(height_map.to_image(), samples, seed))
        if not np.isfinite(thickness).all():
            raise NonFiniteError("The completer computed a non-finite shape. Its weights may be corrupt.")
        added_points, uncertainty, voxel_size = _extract_occluded_surface(
            height_map, inliers, np.median(thickness, 0), thickness.std(0, ddof=1)
        )
        candidates = compute_sphere_directions(100)
        if floor is not None:
            is_above = (added_points - floor[0]) @ floor[1] > 0
            added_points = added_points[is_above]
            uncertainty = uncertainty[is_above]
            candidates = candidates[candidates @ floor[1] > 0.2]
        surface = np.r_[added_points, compute_voxels(inliers, voxel_size)[0]]
        gains = [
            _compute_visibility(surface, candidate, voxel_size)[: len(added_points)] @ (uncertainty + BASE_UNCERTAINTY)
            for candidate in candidates
        ]
        return Completion(
            points=np.r_[observed_points, added_points],
            observed=np.arange(len(observed_points) + len(added_points)) < len(observed_points),
            uncertainty=np.r_[np.zeros(len(observed_points)), uncertainty],
            sight=view_direction,
            next_view=candidates[np.argmax(gains)],
        )
