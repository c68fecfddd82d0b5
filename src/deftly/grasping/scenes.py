"""Detects the table in a scene, and clusters the objects on it. Lengths are in meters."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import ConvexHull, KDTree

from deftly.grasping.clouds import compute_voxels
from deftly.specs import Array

RANSAC_POINT_COUNT = 5000
RANSAC_PLANE_COUNT = 200
INLIER_DISTANCE = 0.005
MIN_TABLE_WIDTH = 0.28
"""A narrower plane may be the face of an object."""
CLUSTER_RADIUS = 0.012
MAX_OBJECT_SIZE = 0.6
MAX_BASE_HEIGHT = 0.12
MAX_OBJECTS = 30
MIN_RELATIVE_DENSITY = 0.3
EDGE_MARGIN = 0.06
"""A low cluster within this distance of the table's boundary is treated as its edge."""


@dataclass(frozen=True)
class Table:
    center: Array
    axes: Array
    """``(3, 3)``: the table frame's axes, as columns. The last is the upward normal."""
    distortion: Array
    """``(6,)``: the coefficients of a quadratic in x and y, which models the depth camera's distortion of the plane."""
    height_threshold: float
    """Points below this height belong to the table."""
    boundary: Array
    """``(E, 3)``: the half-plane equations of its convex hull in x and y."""

    def to_local(self, points: Array) -> Array:
        """Return `points` ``(N, 3)`` in the table frame, with z as the height above the fitted surface."""
        local_points = (points - self.center) @ self.axes
        local_points[:, 2] -= np.clip(_compute_quadratic_basis(local_points) @ self.distortion, -0.02, 0.02)
        return local_points

    def sample_surface(self, point: Array, half_extent: float = 0.3) -> Array:
        """Return a 5 mm grid on the fitted surface around `point`, occluded areas included, in the input frame."""
        offsets = np.arange(-half_extent, half_extent, 0.005)
        xy = np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 2) + self.to_local(point[None])[:, :2]
        heights = np.clip(_compute_quadratic_basis(xy) @ self.distortion, -0.02, 0.02)
        return np.c_[xy, heights] @ self.axes.T + self.center


def _compute_quadratic_basis(points: Array) -> Array:
    x, y = points[:, :2].T
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], 1)


def _cluster_points(points: Array, radius: float) -> Array:
    """Return each point's connected component in the graph of pairs within `radius`."""
    pairs = KDTree(points).query_pairs(radius, output_type="ndarray")
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (len(points),) * 2), directed=False)[1]


def remove_flying_pixels(depth: Array, focal_length: float) -> Array:
    """Return `depth` with 0 at the pixels that a real camera interpolates between a near surface and a far one."""
    padded = np.pad(np.where(depth > 0, depth, np.nan), 1, "edge")
    threshold = np.maximum(5 * depth / focal_length, 0.006)
    is_flying = np.zeros(depth.shape, bool)
    for before, after in ((padded[:-2, 1:-1], padded[2:, 1:-1]), (padded[1:-1, :-2], padded[1:-1, 2:])):
        is_flying |= ~(np.abs(before - depth) < threshold) & ~(np.abs(after - depth) < threshold)
    return np.where(is_flying, 0, depth)


def find_table(points: Array, in_camera_frame: bool) -> Table | None:
    """Fit the dominant plane by RANSAC. Return None if it is narrower than `MIN_TABLE_WIDTH`, or has few inliers.

    Its normal faces the origin if `in_camera_frame`, and otherwise the side with the most points.
    """
    rng = np.random.default_rng(0)
    sample = points[rng.integers(len(points), size=RANSAC_POINT_COUNT)]
    triples = sample[rng.integers(RANSAC_POINT_COUNT, size=(RANSAC_PLANE_COUNT, 3))]
    normals = np.cross(triples[:, 1] - triples[:, 0], triples[:, 2] - triples[:, 0])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-30
    is_inlier = (np.abs(sample @ normals.T - (triples[:, 0] * normals).sum(1)) < INLIER_DISTANCE) & normals.any(1)
    inliers = sample[is_inlier[:, is_inlier.sum(0).argmax()]]
    if len(inliers) < RANSAC_POINT_COUNT // 10:
        return None
    clusters = _cluster_points(inliers, 0.08)
    inliers = inliers[clusters == np.bincount(clusters).argmax()]
    center = inliers.mean(0)
    axes = np.linalg.eigh(np.cov(inliers.T))[1][:, ::-1].copy()
    if np.ptp(inliers @ axes[:, 1]) < MIN_TABLE_WIDTH:
        return None
    boundary = ConvexHull((inliers - center) @ axes[:, :2]).equations
    local_points = (sample - center) @ axes
    heights = local_points[(local_points[:, :2] @ boundary[:, :2].T + boundary[:, 2] < 0).all(1), 2]
    object_heights = heights[(np.abs(heights) > 3 * INLIER_DISTANCE) & (np.abs(heights) < 0.3)]
    axes[:, 2] *= -1 if (-center @ axes[:, 2] if in_camera_frame else np.sign(object_heights).sum()) < 0 else 1
    axes[:, 1] = np.cross(axes[:, 2], axes[:, 0])
    local_points = (sample - center) @ axes
    distortion = np.zeros(6)
    height_threshold = INLIER_DISTANCE
    in_bounds = (np.abs(local_points[:, :2]) < np.abs((inliers - center) @ axes[:, :2]).max(0) + 0.05).all(1)
    for _ in range(3):
        residuals = np.abs(local_points[:, 2] - _compute_quadratic_basis(local_points) @ distortion)
        surface_points = local_points[in_bounds & (residuals < 1.3 * height_threshold)]
        basis = _compute_quadratic_basis(surface_points)
        distortion = np.linalg.lstsq(basis, surface_points[:, 2])[0]
        median_residual = np.median(np.abs(surface_points[:, 2] - basis @ distortion))
        height_threshold = float(np.clip(5.5 * median_residual, 0.003, 0.015))
    return Table(center, axes, distortion, height_threshold, ConvexHull((inliers - center) @ axes[:, :2]).equations)


def find_objects(points: Array, table: Table) -> Array:
    """Return labels ``(N,)``: from 1 by descending object size, or 0. Objects in contact have the same label."""
    local_points = table.to_local(points)
    labels = np.zeros(len(points), int)
    heights = local_points[:, 2]
    indices = np.flatnonzero(
        (heights > table.height_threshold) & (heights < 1) & (np.abs(local_points[:, :2]) < 2).all(1)
    )
    if not len(indices):
        return labels
    voxels, voxel_indices = compute_voxels(local_points[indices], CLUSTER_RADIUS / 2)
    # Depth cameras produce flying pixels in the gaps between objects, so only dense voxels connect clusters.
    density = np.bincount(voxel_indices)
    is_dense = density >= MIN_RELATIVE_DENSITY * np.median(density[voxel_indices])
    distances, nearest_indices = KDTree(voxels[is_dense]).query(voxels)
    dense_clusters = 1 + _cluster_points(voxels[is_dense], CLUSTER_RADIUS)
    clusters = _merge_fragments(voxels, np.where(distances < 2 * CLUSTER_RADIUS, dense_clusters[nearest_indices], 0))
    sizes = np.bincount(clusters[is_dense])
    for cluster in np.argsort(-sizes)[: min((sizes >= 12).sum(), 10 * MAX_OBJECTS)]:
        members = voxels[clusters == cluster]
        boundary_distance = (table.boundary @ np.r_[members[:, :2].mean(0), 1]).max()  # negative inside
        is_on_table = boundary_distance < 0.01 and members[:, 2].min() < MAX_BASE_HEIGHT
        min_height = 1.6 * table.height_threshold + (0.02 if boundary_distance > -EDGE_MARGIN else 0)
        has_valid_size = (
            np.quantile(members[:, 2], 0.9) > min_height and np.ptp(members, axis=0).max() < MAX_OBJECT_SIZE
        )
        if is_on_table and has_valid_size and labels.max() < MAX_OBJECTS:
            labels[indices[clusters[voxel_indices] == cluster]] = labels.max() + 1
    return labels


def _merge_fragments(voxels: Array, clusters: Array) -> Array:
    """Merge each cluster into its largest neighbor, if it is unsupported by the table or is much smaller."""
    sizes = np.bincount(clusters)
    sizes[0] = 0
    tree = KDTree(voxels)
    for cluster in np.argsort(sizes)[-min(int((sizes > 0).sum()), 10 * MAX_OBJECTS) :]:
        members = voxels[clusters == cluster]
        is_unsupported = members[:, 2].min() > 0.025
        radius = 0.04 if is_unsupported else 0.02
        neighbors = clusters[np.concatenate(tree.query_ball_point(members[:: len(members) // 200 + 1], radius))]
        largest = neighbors[sizes[neighbors].argmax()]
        if sizes[largest] > sizes[cluster] * (1 if is_unsupported else 5):
            clusters[clusters == cluster] = largest
            sizes[largest] += sizes[cluster]
    return clusters


def find_largest_cluster(points: Array) -> Array:
    """Return a mask ``(N,)`` of the largest cluster. The edges of a user's mask often include background points."""
    voxels, voxel_indices = compute_voxels(points, CLUSTER_RADIUS)
    clusters = _cluster_points(voxels, 3 * CLUSTER_RADIUS)[voxel_indices]
    return clusters == np.bincount(clusters).argmax()
