"""Depth rendering, surface sampling and antipodal grasp sampling on triangles ``(F, 3, 3)`` in meters."""

import numba
import numpy as np
from scipy.spatial.transform import Rotation

from deftly.grasping.gripper import Gripper
from deftly.specs import Array

PIXEL_SIZE = 0.003
NOISE = 0.001
"""The default standard deviation of the sensor noise, in meters."""
FRICTION_CONE_COSINE = np.cos(np.radians(35))


@numba.njit(cache=True, fastmath=True)
def rasterise(triangles: Array, depth: Array) -> None:
    """Draw `triangles`, with x and y in pixels, into the z-buffer `depth`, which keeps the minimum z."""
    for a, b, c in triangles:
        area = (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
        if abs(area) < 1e-12:
            continue
        for x in range(int(np.ceil(min(a[0], b[0], c[0]))), int(max(a[0], b[0], c[0])) + 1):
            for y in range(int(np.ceil(min(a[1], b[1], c[1]))), int(max(a[1], b[1], c[1])) + 1):
                u = ((x - a[0]) * (c[1] - a[1]) - (y - a[1]) * (c[0] - a[0])) / area
                v = ((b[0] - a[0]) * (y - a[1]) - (b[1] - a[1]) * (x - a[0])) / area
                if u >= 0 and v >= 0 and u + v <= 1:
                    depth[x, y] = min(depth[x, y], a[2] + u * (b[2] - a[2]) + v * (c[2] - a[2]))


def render_random_view(
    triangles: Array, rng: np.random.Generator, pixel_size: float = PIXEL_SIZE, noise_std: float = NOISE
) -> Array:
    """Return the points ``(N, 3)`` visible to an orthographic camera of random orientation, with Gaussian noise."""
    return render_view(triangles, Rotation.random(rng=rng).as_matrix(), rng, pixel_size, noise_std)


def render_view(
    triangles: Array, axes: Array, rng: np.random.Generator, pixel_size: float = PIXEL_SIZE, noise_std: float = NOISE
) -> Array:
    """Return the points ``(N, 3)`` visible to an orthographic camera along ``axes[:, 2]``, with Gaussian noise."""
    camera_triangles = triangles @ axes
    origin = camera_triangles.min((0, 1)) - pixel_size * rng.random(3)
    pixel_triangles = (camera_triangles - origin) / pixel_size
    depth = np.full(pixel_triangles.max((0, 1))[:2].astype(int) + 1, 1e9)
    rasterise(pixel_triangles, depth)
    is_covered = depth < 1e9
    points = (np.c_[np.argwhere(is_covered), depth[is_covered]] * pixel_size + origin) @ axes.T
    return points + rng.normal(0, noise_std, points.shape)


def sample_surface(triangles: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return uniformly distributed points ``(count, 3)`` on `triangles`, and their outward unit normals."""
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    areas = np.linalg.norm(normals, axis=1)
    faces = rng.choice(len(areas), count, p=areas / areas.sum())
    points = np.einsum("nv,nvd->nd", rng.dirichlet([1, 1, 1], count), triangles[faces])
    return points, normals[faces] / areas[faces, None]


@numba.njit(cache=True, fastmath=True)
def _cast_rays(
    origins: Array, directions: Array, inverse_bases: Array, vertices: Array, normals: Array, max_distance: float
) -> Array:
    """Return each ray's distance to its last exit within `max_distance` and inside the friction cone, or 0."""
    distances = np.zeros(len(origins))
    for ray in range(len(origins)):
        x, y, z = origins[ray]
        ray_x, ray_y, ray_z = directions[ray]
        for face in range(len(vertices)):
            cosine = normals[face, 0] * ray_x + normals[face, 1] * ray_y + normals[face, 2] * ray_z
            if cosine > FRICTION_CONE_COSINE:
                dx = x - vertices[face, 0]
                dy = y - vertices[face, 1]
                dz = z - vertices[face, 2]
                distance = -(normals[face, 0] * dx + normals[face, 1] * dy + normals[face, 2] * dz) / cosine
                if distances[ray] < distance < max_distance:
                    dx += distance * ray_x
                    dy += distance * ray_y
                    dz += distance * ray_z
                    u = inverse_bases[face, 0, 0] * dx + inverse_bases[face, 0, 1] * dy + inverse_bases[face, 0, 2] * dz
                    v = inverse_bases[face, 1, 0] * dx + inverse_bases[face, 1, 1] * dy + inverse_bases[face, 1, 2] * dz
                    if u >= 0 and v >= 0 and u + v <= 1:
                        distances[ray] = distance
    return distances


def sample_grasp_poses(centers: Array, closing_axes: Array, gripper: Gripper, rng: np.random.Generator) -> Array:
    """Return poses ``(N, 4, 4)`` that close along `closing_axes` on `centers`, with a random approach and depth."""
    approach = np.cross(closing_axes, rng.normal(size=closing_axes.shape))
    approach /= np.linalg.norm(approach, axis=1, keepdims=True)
    depth = gripper.tip - (gripper.tip - gripper.palm_face) * rng.uniform(0.1, 0.85, (len(closing_axes), 1))
    poses = np.tile(np.eye(4), (len(closing_axes), 1, 1))
    poses[:, :3] = np.stack([closing_axes, np.cross(approach, closing_axes), approach, centers - depth * approach], -1)
    return poses


def sample_antipodal_grasps(triangles: Array, gripper: Gripper, attempt_count: int, rng: np.random.Generator) -> Array:
    """Return up to `attempt_count` poses whose fingers contact opposing faces. They are not checked for collision."""
    edges = triangles[:, 1:] - triangles[:, :1]
    normals = np.cross(edges[:, 0], edges[:, 1])
    norms = np.linalg.norm(normals, axis=1)
    has_area = norms > 1e-12
    normals = normals[has_area] / norms[has_area, None]
    inverse_bases = np.linalg.inv(np.concatenate([edges[has_area], normals[:, None]], 1).swapaxes(1, 2))
    points, point_normals = sample_surface(triangles, attempt_count, rng)
    axes = rng.normal(-point_normals, 0.04)
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    widths = _cast_rays(points, axes, inverse_bases, triangles[has_area, 0], normals, gripper.width)
    return sample_grasp_poses((points + axes * widths[:, None] / 2)[widths > 0], axes[widths > 0], gripper, rng)
