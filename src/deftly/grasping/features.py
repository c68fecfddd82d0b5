"""Grid features of a point cloud in the gripper frame, by trilinear splatting.

They are invariant to a rigid motion of both cloud and gripper, so every network on them is exactly equivariant.
Lengths are in meters from the pinch point, for a gripper of the Panda's size.
"""

import numba
import numpy as np

from deftly.grasping.clouds import PADDING_VALUE
from deftly.specs import Array

# Each grid has three values per item, for x, y and z: node counts, the first node's position, and nodes per meter.
FINGER_GRID = (21, 5, 7, -0.06, -0.022, -0.04, 1 / 0.006, 1 / 0.011, 1 / 0.012)
HAND_GRID = (9, 5, 8, -0.12, -0.05, -0.08, 1 / 0.03, 1 / 0.025, 1 / 0.02)
GLOBAL_GRID = (6, 6, 6, -0.125, -0.125, -0.115, 1 / 0.05, 1 / 0.05, 1 / 0.05)
NORMAL_GRID = (6, 2, 3, -0.045, -0.02, -0.035, 1 / 0.018, 1 / 0.04, 1 / 0.03)
NORMAL_CHANNELS = 7
MOMENT_COUNT = 16
GLOBAL_POINT_COUNT = 256
_HAND_OFFSET, _GLOBAL_OFFSET, _NORMAL_OFFSET, _MOMENT_OFFSET = np.cumsum(
    [
        np.prod(grid[:3]) * (NORMAL_CHANNELS if grid is NORMAL_GRID else 1)
        for grid in (FINGER_GRID, HAND_GRID, GLOBAL_GRID, NORMAL_GRID)
    ]
).tolist()
FEATURE_DIM = _MOMENT_OFFSET + MOMENT_COUNT


@numba.njit(inline="always", fastmath=True)
def _splat_point(out: Array, offset: int, grid: tuple, x: float, y: float, z: float, values: tuple) -> bool:
    """Add `values` to the eight nodes around a point with trilinear weights. Return whether it is inside `grid`."""
    nx, ny, nz, x0, y0, z0, sx, sy, sz = grid
    u = (x - x0) * sx
    v = (y - y0) * sy
    w = (z - z0) * sz
    if not (0 <= v < ny - 1 and 0 <= w < nz - 1 and 0 <= u < nx - 1):
        return False
    i = int(u)
    j = int(v)
    k = int(w)
    u -= i
    v -= j
    w -= k
    for di in range(2):
        for dj in range(2):
            for dk in range(2):
                weight = (u if di else 1 - u) * (v if dj else 1 - v) * (w if dk else 1 - w)
                node = offset + (((i + di) * ny + j + dj) * nz + k + dk) * len(values)
                for channel in range(len(values)):
                    out[np.uint64(node + channel)] += weight * values[channel]
    return True


@numba.njit(inline="always", fastmath=True)
def rotate_into_frame(axes: Array, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Return ``axes[:3, :3].T @ (x, y, z)``."""
    return (
        axes[0, 0] * x + axes[1, 0] * y + axes[2, 0] * z,
        axes[0, 1] * x + axes[1, 1] * y + axes[2, 1] * z,
        axes[0, 2] * x + axes[1, 2] * y + axes[2, 2] * z,
    )


@numba.njit(cache=True, fastmath=True, nogil=True)
def compute_grid_features(clouds: Array, pinch_points: Array, rotations: Array) -> Array:
    """Map `clouds` ``(B, N, 6)``, `pinch_points` ``(B, K, 3)`` and `rotations` ``(B, K, 3, 3)`` to ``(B, K, D)``."""
    result = np.zeros((*pinch_points.shape[:2], FEATURE_DIM), np.float32)
    for row, cloud in enumerate(clouds):
        point_count = np.sum(cloud[:, 0] < PADDING_VALUE / 2)
        global_count = min(point_count, GLOBAL_POINT_COUNT)
        for column in range(pinch_points.shape[1]):
            out = result[row, column]
            axes = rotations[row, column]
            px, py, pz = pinch_points[row, column]
            moments = out[_MOMENT_OFFSET:]
            for point in range(point_count):
                x, y, z = rotate_into_frame(axes, cloud[point, 0] - px, cloud[point, 1] - py, cloud[point, 2] - pz)
                if point < 2 * GLOBAL_POINT_COUNT:
                    _splat_point(out, _HAND_OFFSET, HAND_GRID, x, y, z, (0.25,))
                in_finger_grid = _splat_point(out, 0, FINGER_GRID, x, y, z, (2.0,))
                if in_finger_grid or point < global_count:
                    nx, ny, nz = rotate_into_frame(axes, cloud[point, 3], cloud[point, 4], cloud[point, 5])
                    if in_finger_grid:
                        normal_terms = (np.float32(1), nx * nx, nx * ny, nx * nz, nx, ny, nz)
                        _splat_point(out, _NORMAL_OFFSET, NORMAL_GRID, x, y, z, normal_terms)
                    if point < global_count:
                        _splat_point(out, _GLOBAL_OFFSET, GLOBAL_GRID, x, y, z, (20.0 / global_count,))
                        for index, value in enumerate((x, y, z, x * x, y * y, z * z, x * y, x * z, y * z, nx, ny, nz)):
                            moments[index] += value
            for node in range(_NORMAL_OFFSET):  # occupancy saturates, to be insensitive to point density
                out[node] = 2 * out[node] / (1 + out[node])
            for node in range(_NORMAL_OFFSET, _MOMENT_OFFSET, NORMAL_CHANNELS):
                gain = 2 / (2 + out[node])
                for channel in range(NORMAL_CHANNELS):
                    out[node + channel] *= gain
            moments /= global_count
            for index, (i, j) in enumerate(((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))):
                moments[3 + index] = 2 * np.tanh(700 * (moments[3 + index] - moments[i] * moments[j]))
            for index in range(3):
                moments[12 + index] = 2 * np.tanh(80 * moments[index])
                moments[index] *= 30
                moments[9 + index] *= 4
            moments[15] = np.log(point_count / 500)
    return result
