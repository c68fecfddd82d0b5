"""Finds the crop box of a point cloud from the motion in the data. Needs no torch."""

from collections.abc import Iterable
from itertools import product

import numpy as np

from deftly.specs import Array

MAX_POINT_COUNT = 20_000
VOXELS_PER_SIDE = 48
MARGIN_FRACTION = 0.15


def find_motion_bounds(clouds: Iterable[Array]) -> tuple[float, ...] | None:
    """Bound the points that differ between `clouds` ``(N, 3)``. Static ones, such as walls, carry no information.

    Returns:
        The minimum x, y and z, then the maximum, in the clouds' frame and unit. None if nothing moves.
    """
    frames = [cloud[np.isfinite(cloud).all(1) & cloud.any(1)] for cloud in clouds]
    frames = [cloud[:: -(-len(cloud) // MAX_POINT_COUNT)] for cloud in frames if len(cloud)]
    points = np.concatenate(frames)
    # Percentiles keep a distant wall from enlarging the voxels.
    voxel_size = np.ptp(np.percentile(points, [15, 85], axis=0), axis=0).max() * 2 / VOXELS_PER_SIDE or 1.0
    strides = np.array([1, 2**20, 2**40])
    voxel_ids = [np.floor(cloud / voxel_size).astype(np.int64) @ strides for cloud in frames]
    # Occupancy is dilated by one voxel, so that noise does not count as motion.
    neighbor_offsets = np.array(list(product((-1, 0, 1), repeat=3))) @ strides
    occupied_ids, frame_counts = np.unique(
        np.concatenate([np.unique(np.unique(ids)[:, None] + neighbor_offsets) for ids in voxel_ids]), return_counts=True
    )
    moving_points = points[frame_counts[np.searchsorted(occupied_ids, np.concatenate(voxel_ids))] < 0.6 * len(frames)]
    if len(moving_points) < len(frames):
        return None
    low, high = np.percentile(moving_points, [0.2, 99.8], axis=0)
    margin = MARGIN_FRACTION * (high - low).max() + voxel_size
    return tuple(np.r_[low - margin, high + margin].round(6).tolist())
