"""Training objects: procedural unions of convex parts, and convex decompositions of meshes. Lengths are in meters."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from deftly.errors import require, require_extra
from deftly.geometry.mesh_io import read_mesh
from deftly.specs import Array

VESSEL_SEGMENT_COUNT = 16


@dataclass(frozen=True)
class Body:
    triangles: Array
    """``(F, 3, 3)``: the visual mesh, wound counterclockwise as viewed from outside."""
    parts: list[Array]
    """The vertices ``(V, 3)`` of each convex collision part."""
    mass: float
    """In kilograms."""


def _compute_hull(points: Array) -> tuple[Array, float]:
    """Return the outward-facing triangles and the volume of the convex hull of `points`."""
    hull = ConvexHull(points)
    faces = points[hull.simplices]
    is_inward = (np.cross(faces[:, 1] - faces[:, 0], faces[:, 2] - faces[:, 0]) * hull.equations[:, :3]).sum(1) < 0
    return np.where(is_inward[:, None, None], faces[:, ::-1], faces), hull.volume


def _sample_log_uniform(rng: Generator, low: ArrayLike, high: ArrayLike, count: int | None = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))


def _sample_width(rng: Generator) -> float:
    """Sample an object width, with most density just below and above the gripper's opening."""
    return float(
        rng.choice([rng.uniform(0.012, 0.06), rng.uniform(0.055, 0.078), rng.uniform(0.08, 0.13)], p=[0.45, 0.42, 0.13])
    )


def _build_cuboid(size: Array) -> Array:
    return (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) * size


def _build_superellipsoid(size: Array, xy_exponent: float, z_exponent: float) -> Array:
    """Return its vertices. An exponent near 0 gives square edges, and 1 gives round ones."""

    def compute_superellipse(angles: Array, exponent: float) -> list[Array]:
        return [np.sign(values) * np.abs(values.round(9)) ** exponent for values in (np.cos(angles), np.sin(angles))]

    is_large = min(size[:2]) > 0.04
    x, y = compute_superellipse(np.linspace(0, 2 * np.pi, 24 if is_large else 12, endpoint=False), xy_exponent)
    radii, z = compute_superellipse(np.linspace(-1.45, 1.45, 10 if is_large and z_exponent > 0.5 else 6), z_exponent)
    vertices = np.stack([np.outer(radii, x), np.outer(radii, y), np.outer(z, np.ones_like(x))], -1)
    return vertices.reshape(-1, 3) * size / 2


def _sample_primitive(rng: Generator, size: Array) -> Array:
    """Return the vertices of a cuboid, or of a superellipsoid that may taper along z."""
    if rng.random() < 0.25:
        return _build_cuboid(size)
    points = _build_superellipsoid(np.asarray(size), *rng.choice([0.15, 0.5, 1.0, 1.0], 2))
    points[:, :2] *= 1 + rng.choice([0, rng.uniform(-0.7, 0.7)]) * points[:, 2:] / size[2]
    return points


def _build_rod(start: Array, end: Array, widths: Array, is_square: bool = False) -> Array:
    """Return a prism from `start` to `end` in the xy plane. `widths` are its sizes in that plane and along z."""
    axis = (end - start) / np.linalg.norm(end - start)
    angles = np.linspace(0, 2 * np.pi, 4 if is_square else 10, endpoint=False) + np.pi / 4
    section = np.outer(np.cos(angles), np.cross(axis, [0, 0, 1])) * widths[0]
    section += np.outer(np.sin(angles), [0, 0, widths[1]])
    section *= 0.707 if is_square else 0.5
    return np.r_[start - 0.15 * widths[0] * axis + section, end + 0.15 * widths[0] * axis + section]


def _build_arc(radius: float, angle: float, segment_count: int, widths: Array, is_square: bool = False) -> list[Array]:
    angles = np.linspace(-angle / 2, angle / 2, segment_count + 1)
    path = radius * np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    return [_build_rod(path[index], path[index + 1], widths, is_square) for index in range(segment_count)]


def _sample_box(rng: Generator) -> list[Array]:
    width = _sample_width(rng)
    size = np.r_[width, width * _sample_log_uniform(rng, 1, 5, 2) ** rng.choice([0.2, 1])].clip(max=0.25)
    return [_build_cuboid(size) if rng.random() < 0.6 else _build_superellipsoid(size, 0.15, 0.15)]


def _sample_cylinder_or_ellipsoid(rng: Generator) -> list[Array]:
    width = _sample_width(rng)
    if rng.random() < 0.45:
        return [_build_superellipsoid(np.array([width, width, _sample_log_uniform(rng, 0.02, 0.2)]), 1, 0.1)]
    size = width * np.array([1, rng.uniform(0.97, 1.1), rng.choice([1, rng.uniform(0.7, 1.6)])])
    points = _build_superellipsoid(size, 1, rng.uniform(0.8, 1))
    points[:, :2] *= 1 + rng.choice([0, 0.5]) * rng.random() * points[:, 2:] / width
    return [points]


def _sample_vessel(rng: Generator) -> list[Array]:
    """Sample a cup, a bowl or a plate, with an optional handle."""
    radius = _sample_log_uniform(rng, 0.024, 0.135)
    thickness = rng.uniform(0.002, 0.007)
    height = min(radius * _sample_log_uniform(rng, 0.2 if radius > 0.06 else 1, 3), 0.24)
    base_radius = radius * rng.uniform(0.45 if height < radius else 0.7, 1)
    profile = [(base_radius, 0), (radius, height)]
    if base_radius < 0.7 * radius and rng.random() < 0.6:
        profile.insert(1, (base_radius + 0.65 * (radius - base_radius), 0.4 * height))
    angles = np.linspace(0, 2 * np.pi, VESSEL_SEGMENT_COUNT + 1)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    parts = [np.array([[*(base_radius * direction), z] for direction in circle for z in (0, thickness)])]
    for segment in range(VESSEL_SEGMENT_COUNT):
        for level in range(len(profile) - 1):
            section = [
                (r - inset, z + inset * (height < radius))
                for r, z in profile[level : level + 2]
                for inset in (0, thickness)
            ]
            parts.append(np.array([[*(r * circle[edge]), z] for r, z in section for edge in (segment, segment + 1)]))
    if height > 1.2 * radius and rng.random() < 0.5:
        handle = _build_arc(0.33 * height, 3.3, 4, rng.uniform([0.005, 0.008], [0.016, 0.025]))
        parts += [part[:, [0, 2, 1]] + [(base_radius + radius) / 2, 0, 0.55 * height] for part in handle]
    return parts


def _sample_tool(rng: Generator) -> list[Array]:
    """Sample a handle with an optional shaft and up to two heads: cutlery, screwdrivers, hammers and drills."""
    width = _sample_log_uniform(rng, 0.008, 0.05)
    length = rng.uniform(0.06, 0.2)
    aspect_ratio = rng.choice([1, rng.uniform(0.15, 0.8)])
    parts = [_sample_primitive(rng, np.array([width, max(width * aspect_ratio, 0.003), length]))]
    tip_z = length / 2
    if rng.random() < 0.5:
        shaft_length = rng.uniform(0.02, 0.1)
        shaft = _sample_primitive(rng, np.r_[_sample_log_uniform(rng, 0.003, 0.016, 2), 1.2 * shaft_length])
        parts.append(shaft + np.array([0, 0, tip_z + shaft_length / 2]))
        tip_z += shaft_length
    for end_z in [tip_z, -length / 2][: rng.choice(3, p=[0.2, 0.6, 0.2])]:
        size = np.array(
            [
                _sample_log_uniform(rng, 0.015, 0.17),
                max(width * aspect_ratio * _sample_log_uniform(rng, 0.3, 1.6), 0.002),
                _sample_log_uniform(rng, 0.02, 0.08),
            ]
        )
        head = _sample_primitive(rng, size[::-1])[:, ::-1]
        parts.append(head + np.array([rng.uniform(-0.3, 0.3) * size[0], 0, end_z + np.sign(end_z) * size[2] / 3]))
    return parts


def _sample_curved_rod(rng: Generator) -> list[Array]:
    """Sample an arc, a ring, or two arcs that cross as in pliers."""
    widths = _sample_log_uniform(rng, 0.007, 0.045) * np.array([1, _sample_log_uniform(rng, 0.6, 1.6)])
    is_square = rng.random() < 0.4
    radius = rng.uniform(0.02, 0.15) + widths[0] / 2
    parts = _build_arc(radius, min(rng.uniform(0.08, 0.25) / radius, 6.2), 5, widths, is_square)
    if widths[0] < 0.025 and rng.random() < 0.6:
        rotation = Rotation.from_rotvec([0, 0, rng.uniform(0.1, 0.6)])
        parts = [rotation.apply(part - [radius, 0, 0]) for part in parts]
        parts += [part * [-1, 1, 1] for part in parts]
    return parts


def _sample_bottle(rng: Generator) -> list[Array]:
    size = np.array([_sample_width(rng) + 0.01, rng.uniform(0.05, 0.11), rng.uniform(0.05, 0.2)])
    neck_size = np.r_[np.full(2, rng.uniform(0.015, 0.04)), rng.uniform(0.03, 0.1)]
    neck_center = np.array([0, 0, size[2] / 2 + neck_size[2] / 3])
    head = _sample_primitive(rng, rng.uniform(0.02, [0.04, 0.09, 0.04]))
    head = head + neck_center + np.array([0, 0.01, neck_size[2] / 2])
    parts = [_sample_primitive(rng, size), _build_superellipsoid(neck_size, 1, 0.1) + neck_center]
    return [*parts, head] if rng.integers(2) else parts


def _sample_assembly(rng: Generator) -> list[Array]:
    parts = [_sample_primitive(rng, _sample_log_uniform(rng, 0.015, [0.07, 0.09, 0.2], 3))]
    for _ in range(rng.integers(1, 5)):
        rotation = Rotation.random(rng=rng) if rng.random() < 0.4 else Rotation.create_group("O")[rng.integers(24)]
        part = _sample_primitive(rng, _sample_log_uniform(rng, [0.005, 0.012, 0.02], [0.05, 0.07, 0.16], 3))
        parts.append(rotation.apply(part) + 0.8 * rng.choice(parts[0]))
    return parts


SAMPLER_PROBABILITIES: dict[Callable[[Generator], list[Array]], float] = {
    _sample_box: 0.19,
    _sample_cylinder_or_ellipsoid: 0.2,
    _sample_vessel: 0.17,
    _sample_tool: 0.19,
    _sample_curved_rod: 0.08,
    _sample_bottle: 0.07,
    _sample_assembly: 0.1,
}


def generate_body(seed: int, scale: float = 1.0) -> Body:
    """Return a procedural object for a gripper that is `scale` times as wide as the Panda's."""
    rng = np.random.default_rng([seed, 7])
    samplers = list(SAMPLER_PROBABILITIES)
    sample_parts = samplers[rng.choice(len(samplers), p=list(SAMPLER_PROBABILITIES.values()))]
    parts = [scale * part for part in sample_parts(rng)]
    faces, volumes = zip(*map(_compute_hull, parts), strict=True)
    mass = np.clip(sum(volumes) * _sample_log_uniform(rng, 150, 3000), 0.005 * scale**3, 1.1 * scale**3)
    return Body(np.concatenate(faces), parts, float(mass))


def decompose_mesh(mesh: trimesh.Trimesh | Path, mass: float | None = None) -> Body:
    """Split `mesh`, in meters, into convex parts with CoACD. `mass` in kg defaults to 400 kg/m³ of those parts."""
    require_extra("coacd", "grasping")
    import coacd

    name = mesh if isinstance(mesh, Path) else "The mesh"
    mesh = read_mesh(mesh) if isinstance(mesh, Path) else mesh
    require(
        0.003 < max(mesh.extents) < 3, f"{name} has an extent of {max(mesh.extents):.3g}. Meshes must be in meters."
    )
    coacd.set_log_level("error")
    coarse_options = {
        "preprocess_resolution": 40,
        "resolution": 1000,
        "mcts_nodes": 10,
        "mcts_iterations": 30,
        "mcts_max_depth": 2,
    }
    hulls = coacd.run_coacd(
        coacd.Mesh(mesh.vertices, mesh.faces), 0.05, preprocess_mode="off", **coarse_options, seed=0
    )
    parts = [np.asarray(vertices) for vertices, _ in hulls]
    return Body(np.array(mesh.triangles), parts, mass or 400 * sum(_compute_hull(part)[1] for part in parts))
