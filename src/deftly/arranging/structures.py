"""The structures that an instruction can request: a generator of training examples, and a geometric check.

`sizes` ``(N, 2)`` list the short side first, so at a yaw of 0 the long side points away from the person. The first
object of a relation is the anchor. In a place setting, `roles` ``(N,)`` are indices into `ROLES`.
"""

import numpy as np
import torch
from torch import Tensor

from deftly.arranging.rectangles import compute_half_extents, compute_separations
from deftly.specs import Array

DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "front": (0, -1), "behind": (0, 1)}
RELATIONS = (*DIRECTIONS, "near")
STRUCTURES = ("row", "column", "circle", "setting", *RELATIONS)
ROLES = ("plate", "napkin", "fork", "knife", "spoon", "cup")
MIN_OBJECT_COUNTS = {"circle": 3}
MAX_OBJECT_COUNTS = dict.fromkeys(RELATIONS, 2) | {"setting": len(ROLES)}
DEFAULT_MAX_OBJECT_COUNT = 12
POSITION_TOLERANCE = 0.015
"""The maximum deviation from a line, in meters."""
YAW_TOLERANCE = np.radians(12)
MAX_NEIGHBOR_GAP = 0.1
"""In meters."""


def _compute_row_positions(widths: Array, gap: float) -> Array:
    """Return the centers of adjacent objects that are `gap` apart, in a row centered at 0."""
    edges = np.cumsum(widths + gap)
    return edges - (widths + gap) / 2 - edges[-1] / 2


def generate_poses(structure: str, sizes: Array, roles: Array, rng: np.random.Generator) -> Array:
    """Return random poses ``(N, 3)`` that form `structure` around the origin, in meters and radians.

    For a relation, `sizes[0]` is the size of the anchor's axis-aligned bounding box.
    """
    count = len(sizes)
    poses = np.zeros((count, 3))
    gap = rng.uniform(0.015, 0.05)
    if structure in ("row", "column"):
        axis = int(structure == "column")
        poses[:, axis] = _compute_row_positions(sizes[:, 0], gap)
        poses[:, 2] = axis * np.pi / 2
    elif structure == "circle":
        diameters = np.linalg.norm(sizes, axis=1)
        angles = 2 * np.pi * np.arange(count) / count
        radius = ((diameters + np.roll(diameters, 1)).max() / 2 + gap) / (2 * np.sin(np.pi / count))
        poses[:, :2] = radius * np.c_[np.cos(angles), np.sin(angles)]
    elif structure == "setting":
        gap *= 0.6
        plate_half_width = sizes[0, 0] / 2
        for sign, names in ((-1, ("fork", "napkin")), (1, ("knife", "spoon"))):
            edge = plate_half_width
            for index in (index for name in names for index in np.flatnonzero(roles == ROLES.index(name))):
                poses[index, 0] = sign * (edge + gap + sizes[index, 0] / 2)
                edge = edge + gap + sizes[index, 0]
        is_cup = roles == ROLES.index("cup")
        poses[is_cup, 0] = plate_half_width
        poses[is_cup, 1] = sizes[~is_cup, 1].max() / 2 + gap + sizes[is_cup, 1] / 2
    else:
        direction = np.array(DIRECTIONS.get(structure) or list(DIRECTIONS.values())[rng.integers(4)])
        lateral_jitter = rng.normal(0, 0.15 * sizes[0]).clip(-0.03, 0.03) * (direction == 0)
        poses[1, :2] = direction * (sizes.sum(0) / 2 + gap) + lateral_jitter
    return poses


def check_structure(structure: str, poses: Tensor, sizes: Tensor, roles: Array) -> Tensor:
    """Return ``(K,)``: whether each arrangement in `poses` ``(K, N, 3)`` forms `structure`."""
    positions = poses[..., :2]
    half_extents = compute_half_extents(poses, sizes)
    all_have_neighbor = (compute_separations(poses, sizes).amin(-1) < MAX_NEIGHBOR_GAP).all(-1)
    if structure in ("row", "column"):
        axis = int(structure == "column")
        lateral = positions[..., 1 - axis]
        is_collinear = ((lateral - lateral.mean(-1, keepdim=True)).abs() < POSITION_TOLERANCE).all(-1)
        is_aligned = ((poses[..., 2] - axis * np.pi / 2).sin().abs() < np.sin(YAW_TOLERANCE)).all(-1)
        longitudinal, order = positions[..., axis].sort(-1)
        half_widths = half_extents[..., axis].gather(-1, order)
        is_contiguous = (longitudinal.diff() - half_widths[:, 1:] - half_widths[:, :-1] < MAX_NEIGHBOR_GAP).all(-1)
        return is_collinear & is_aligned & is_contiguous
    if structure == "circle":
        offsets = positions - positions.mean(-2, keepdim=True)
        radii = offsets.norm(dim=-1)
        angles = offsets[..., 1].atan2(offsets[..., 0]).sort(-1).values
        angle_steps = torch.cat([angles, angles[:, :1] + 2 * np.pi], -1).diff()
        has_mean_radius = (radii / radii.mean(-1, keepdim=True) - 1).abs() < 0.06
        is_evenly_spaced = (angle_steps / (2 * np.pi / len(sizes)) - 1).abs() < 0.25
        return (has_mean_radius & is_evenly_spaced).all(-1)
    offsets = positions - positions[:, :1]
    if structure == "setting":
        x, y = offsets.unbind(-1)
        x_signs = torch.tensor([0, -1, -1, 1, 1, 1])[roles]
        is_cup = torch.from_numpy(roles == ROLES.index("cup"))
        is_beside_plate = (x_signs * x > half_extents[:, :1, 0]) & (y.abs() < 2 * POSITION_TOLERANCE)
        is_positioned = torch.where(is_cup, (x > 0) & (y > half_extents[:, :1, 1]), is_beside_plate)
        is_aligned = poses[..., 2].sin().abs() < np.sin(YAW_TOLERANCE)
        return (is_positioned & is_aligned)[:, 1:].all(-1) & all_have_neighbor
    if structure == "near":
        return all_have_neighbor
    direction = torch.tensor(DIRECTIONS[structure]).to(poses)
    clears_anchor = (offsets[:, 1] * direction - half_extents.sum(1) * direction.abs()).sum(-1) > 0
    max_lateral_offset = half_extents[:, 0] @ direction.flip(0).abs() + POSITION_TOLERANCE
    return clears_anchor & ((offsets[:, 1] @ direction.flip(0)).abs() < max_lateral_offset) & all_have_neighbor
