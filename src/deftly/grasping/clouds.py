"""Point cloud preprocessing for the networks: voxel downsampling, normals, and the principal-axes frame."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from deftly.grasping.gripper import Gripper
from deftly.specs import Array

CLOUD_ROW_COUNT = 1536
MIN_VOXEL_SIZE = 0.004
NORMAL_NEIGHBOR_COUNT = 12
LENGTH_SCALE = 0.04
"""The translation in meters that has the same weight as a rotation of one radian, for a gripper of the Panda's size."""
PADDING_VALUE = 100.0
"""Fills the rows after a cloud's last point."""


def compute_cell_keys(points: Array, size: float) -> Array:
    """Return ``(N,)`` uint64 keys for `points` ``(N, D)``, equal only for points in the same grid cell of `size`."""
    cells = np.floor(points / size).astype(np.float64, copy=False)
    if len(cells) and np.abs(cells).max() < 2**52:
        indices = (cells - cells.min(0)).astype(np.int64)
        shape = (indices.max(0) + 1).tolist()
        if math.prod(shape) < 2**63:
            return np.ravel_multi_index(tuple(indices.T), shape).astype(np.uint64)
    return np.unique(cells, axis=0, return_inverse=True)[1].astype(np.uint64)  # slower, but for any extent


def compute_voxels(points: Array, size: float) -> tuple[Array, Array]:
    """Return the mean of `points` ``(N, 3)`` in each voxel, in pseudorandom order, and each point's voxel index."""
    keys = compute_cell_keys(points, size)
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        keys *= np.uint64(multiplier)  # an odd multiplier and a xorshift are bijections, so keys stay distinct
        keys ^= keys >> np.uint64(32)
    _, voxel_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.stack([np.bincount(voxel_indices, column) for column in points.T], 1) / counts[:, None], voxel_indices


def estimate_normals(points: Array) -> Array:
    """Return unoriented unit normals ``(N, 3)``, by PCA of each point's nearest neighbors."""
    neighbors = points[KDTree(points).query(points, min(NORMAL_NEIGHBOR_COUNT, len(points)))[1]]
    neighbors -= neighbors.mean(1, keepdims=True)
    return np.linalg.eigh(neighbors.swapaxes(1, 2) @ neighbors)[1][..., 0]


@dataclass(frozen=True)
class CanonicalCloud:
    """An object's points in the frame of their principal axes, which makes results equivariant to the input frame.

    Networks represent a grasp as a *pose vector* ``(7,)`` in this frame: the pinch point in units of `LENGTH_SCALE`,
    then a quaternion (xyzw).
    """

    values: Array
    """``(CLOUD_ROW_COUNT, 6)``: positions scaled to the Panda's size, then normals. Any prefix is a uniform sample."""
    center: Array
    axes: Array
    """``(3, 3)``: the principal axes in the input frame, as columns."""
    gripper: Gripper

    @classmethod
    def from_points(cls, points: Array, gripper: Gripper) -> Self:
        center = points.mean(0)
        axes = np.linalg.eigh(np.cov(points.T))[1][:, ::-1].copy()
        axes *= np.where((((points - center) @ axes) ** 3).sum(0) < 0, -1, 1)
        axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
        local_points = (points - center) @ axes / gripper.scale
        voxel_size = MIN_VOXEL_SIZE
        while len(voxels := compute_voxels(local_points, voxel_size)[0]) > CLOUD_ROW_COUNT:
            voxel_size *= 1.03 * (len(voxels) / CLOUD_ROW_COUNT) ** 0.45
        normals = estimate_normals(voxels)
        values = np.full((CLOUD_ROW_COUNT, 6), PADDING_VALUE, np.float32)
        values[: len(voxels)] = np.c_[voxels, normals * np.where((normals * voxels).sum(1, keepdims=True) < 0, -1, 1)]
        return cls(values, center, axes, gripper)

    def encode_positions(self, points: Array) -> Array:
        """Convert `points` ``(N, 3)`` from meters in the input frame to the frame and unit of pose vectors."""
        return (points - self.center) @ self.axes / (LENGTH_SCALE * self.gripper.scale)

    def encode_poses(self, poses: Array) -> Array:
        """Convert `poses` ``(N, 4, 4)`` in the input frame to pose vectors ``(N, 7)``."""
        quaternions = Rotation.from_matrix(self.axes.T @ poses[:, :3, :3]).as_quat()
        positions = self.encode_positions(poses[:, :3, 3] + self.gripper.pinch_z * poses[:, :3, 2])
        return np.c_[positions, quaternions].astype(np.float32)

    def decode_poses(self, pose_vectors: Array) -> Array:
        """Convert `pose_vectors` ``(N, 7)`` to poses ``(N, 4, 4)`` in the input frame."""
        poses = np.tile(np.eye(4), (len(pose_vectors), 1, 1))
        poses[:, :3, :3] = self.axes @ Rotation.from_quat(pose_vectors[:, 3:].astype(np.float64)).as_matrix()
        pinch_points = LENGTH_SCALE * self.gripper.scale * pose_vectors[:, :3] @ self.axes.T + self.center
        poses[:, :3, 3] = pinch_points - self.gripper.pinch_z * poses[:, :3, 2]
        return poses
