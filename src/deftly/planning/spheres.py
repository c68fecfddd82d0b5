"""Conservative sphere approximation of a convex shape."""

import numpy as np
import trimesh
from scipy.spatial import ConvexHull
from scipy.spatial.distance import cdist

from deftly.specs import Array

MAX_SPHERES = 40
INITIAL_PROTRUSION = 0.04
"""How far a sphere may extend beyond the hull in the first attempt, as a fraction of the bounding box's diagonal."""


def fit_spheres(points: Array) -> Array:
    """Return ``(S, 4)`` centers and radii of spheres that contain the surface of the hull of `points` ``(N, 3)``."""
    rng = np.random.default_rng(0)
    diagonal = max(float(np.linalg.norm(np.ptp(points, axis=0))), 1e-3)
    if _is_coplanar(points):
        points = (points[:, None] + 1e-4 * diagonal * np.r_[np.eye(3), -np.eye(3)]).reshape(-1, 3)
    hull = ConvexHull(points)
    vertices, faces = trimesh.remesh.subdivide_to_size(points, hull.simplices, diagonal / 25, max_iter=20)
    triangles = vertices[faces]
    areas = trimesh.triangles.area(triangles)
    samples = np.r_[
        triangles[rng.choice(len(areas), 1200, p=areas / areas.sum()), 0], rng.permutation(points[hull.vertices])[:200]
    ]
    chords = samples[rng.integers(len(samples), size=(2, 900))]
    centers = chords[0] + rng.uniform(0.1, 0.5, (900, 1)) * (chords[1] - chords[0])
    depths = -(centers @ hull.equations[:, :3].T + hull.equations[:, 3]).max(1)
    protrusions = cdist(centers, samples) - depths[:, None]
    max_protrusion = INITIAL_PROTRUSION * diagonal
    selected = [0] * (MAX_SPHERES + 1)
    while len(selected) > MAX_SPHERES:  # greedy set cover, with a growing tolerance
        coverage = (protrusions < max_protrusion).astype(np.float32)
        uncovered = np.ones(len(samples), np.float32)
        selected = []
        while (gains := coverage @ uncovered).max() > 0 and len(selected) <= MAX_SPHERES:
            selected.append(int(gains.argmax()))
            uncovered *= 1 - coverage[selected[-1]]
        max_protrusion *= 1.2
    # A sphere that contains a triangle's vertices contains the triangle.
    required_radii = cdist(vertices, centers[selected])[faces].max(1)
    assignments = (required_radii - depths[selected]).argmin(1)
    radii = np.zeros(len(selected))
    np.maximum.at(radii, assignments, required_radii[np.arange(len(assignments)), assignments])
    return np.c_[centers[selected], radii][radii > 0]


def _is_coplanar(points: Array) -> bool:
    return bool(np.linalg.matrix_rank(points - points.mean(0), tol=1e-6) < 3)
