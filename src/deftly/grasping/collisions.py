"""Counts the points that collide with an open gripper, and the points between its fingers."""

import numba
import numpy as np
from scipy.spatial import KDTree

from deftly.grasping.features import rotate_into_frame
from deftly.grasping.gripper import Gripper
from deftly.specs import Array

BLOCK_SIZE = 32


@numba.njit(cache=True, fastmath=True, nogil=True)
def _count_contacts(points: Array, spheres: Array, poses: Array, sizes: Array, sweep: float, margin: float) -> Array:
    """`spheres` ``(blocks, 4)`` bound each block of `BLOCK_SIZE` points, so that most blocks can be skipped."""
    half_width, finger_thickness, finger_half_y, tip_z, face_z, palm_half_x, palm_half_y, palm_length, taper = sizes
    result = np.zeros((len(poses), 4))
    x_bound = max(palm_half_x, half_width + finger_thickness) + margin
    y_bound = max(palm_half_y, finger_half_y) + margin
    for row, pose in enumerate(poses):
        px, py, pz = pose[:3, 3]
        collision_count = 0
        enclosed_count = 0
        min_x = half_width
        max_x = -half_width
        for block in range(len(spheres)):
            x, y, z = rotate_into_frame(pose, spheres[block, 0] - px, spheres[block, 1] - py, spheres[block, 2] - pz)
            distance = max(abs(x) - x_bound, abs(y) - y_bound, z - tip_z - margin, face_z - palm_length - sweep - z)
            if distance > spheres[block, 3]:
                continue
            for index in range(BLOCK_SIZE * block, min(BLOCK_SIZE * (block + 1), len(points))):
                x, y, z = rotate_into_frame(pose, points[index, 0] - px, points[index, 1] - py, points[index, 2] - pz)
                if z > tip_z + margin or z < face_z - palm_length - sweep or abs(y) > y_bound:
                    continue
                if z < face_z + margin:
                    tapered_half_y = palm_half_y * min(1, taper + (1 - taper) * 1.5 * (face_z - z) / palm_length)
                    collision_count += abs(x) < palm_half_x + margin and abs(y) < tapered_half_y + margin
                elif abs(y) < finger_half_y + margin and abs(x) < half_width + finger_thickness + margin:
                    if abs(x) > half_width - margin:
                        collision_count += 1
                    else:
                        enclosed_count += 1
                        min_x = min(min_x, x)
                        max_x = max(max_x, x)
        result[row] = float(collision_count), float(enclosed_count), min_x, max_x
    return result


def sort_points_spatially(points: Array) -> Array:
    """Return `points` in k-d tree order, which makes the bounding spheres of the collision check tight."""
    return points[KDTree(points, BLOCK_SIZE).indices]


def count_contacts(points: Array, poses: Array, gripper: Gripper, sweep: float = 0.0, margin: float = 0.0) -> Array:
    """Test `points` ``(N, 3)`` against the open `gripper` at `poses` ``(K, 4, 4)``.

    Args:
        sweep: Meters by which to extend the palm backward along the approach axis.
        margin: Meters by which to inflate every part.

    Returns:
        ``(K, 4)``: the number of points inside the gripper, the number between its fingers, and the minimum and
        maximum x of the latter in the gripper frame.
    """
    finger_x, finger_y, _ = gripper.finger
    palm_x, palm_y, palm_z = gripper.palm
    sizes = [
        gripper.width / 2,
        finger_x,
        finger_y / 2,
        gripper.tip,
        gripper.palm_face,
        palm_x / 2,
        palm_y / 2,
        palm_z,
        gripper.palm_taper,
    ]
    points = np.ascontiguousarray(points, np.float64)
    block_starts = np.arange(0, len(points), BLOCK_SIZE)
    lower = np.minimum.reduceat(points, block_starts)
    upper = np.maximum.reduceat(points, block_starts)
    spheres = np.c_[(lower + upper) / 2, np.linalg.norm(upper - lower, axis=1) / 2]
    return _count_contacts(points, spheres, np.ascontiguousarray(poses), np.array(sizes), sweep, margin)
