"""Pinhole cameras. In the camera frame, x points right, y down and z forward. Does not import torch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deftly.specs import Array


class Intrinsics(NamedTuple):
    """Focal lengths and principal point, in pixels. (0, 0) is the center of the top left pixel."""

    fx: float
    fy: float
    cx: float
    cy: float

    @classmethod
    def centred(cls, height: int, width: int, vertical_degrees: float) -> "Intrinsics":
        """Return the intrinsics of square pixels, a centered principal point and a vertical field of view."""
        focal_length = float(height / 2 / np.tan(np.radians(vertical_degrees) / 2))
        return cls(focal_length, focal_length, (width - 1) / 2, (height - 1) / 2)

    def compute_rays(self, height: int, width: int) -> Array:
        """Return float32 ``(H, W, 3)``: each pixel's point at a depth of 1, in the camera frame."""
        rows, columns = np.indices((height, width), np.float32)
        return np.stack([(columns - self.cx) / self.fx, (rows - self.cy) / self.fy, np.ones_like(rows)], -1)


def depth_to_cloud(depth: ArrayLike, intrinsics: tuple[float, float, float, float]) -> Array:
    """Back-project a depth image to a point cloud.

    Args:
        depth: ``(H, W)``: the distance along the camera's z axis. Invalid pixels (0, NaN) produce no point.
        intrinsics: fx, fy, cx and cy, in pixels.

    Returns:
        Points ``(N, 3)`` in the camera frame, in the unit of `depth`.
    """
    values = np.asarray(depth, np.float32)
    is_valid = np.isfinite(values) & (values > 0)
    return Intrinsics(*intrinsics).compute_rays(*values.shape)[is_valid] * values[is_valid, None]


def farthest_points(points: Array, count: int) -> Array:
    """Farthest point sampling: starting at index 0, repeatedly select the point farthest from all selected ones.

    Args:
        points: ``(N, 3)``.
        count: Number of points to select.

    Returns:
        Indices ``(count,)`` into `points`. They repeat if N < `count`.
    """
    coordinates = np.ascontiguousarray(points.T, np.float32)
    indices = np.zeros(min(count, len(points)), int)
    squared_distances = np.full(len(points), np.inf, np.float32)  # to the nearest selected point
    for iteration in range(1, len(indices)):
        offsets = coordinates - coordinates[:, indices[iteration - 1], None]
        np.minimum(squared_distances, np.einsum("ij,ij->j", offsets, offsets), out=squared_distances)
        indices[iteration] = squared_distances.argmax()
    return np.resize(indices, count)
