"""Differentiable distances between rectangles with `poses` ``(..., N, 3)``, as x, y and yaw, and `sizes` ``(N, 2)``."""

import torch
from torch import Tensor


def _compute_axes(poses: Tensor) -> Tensor:
    """Return ``(..., N, 2, 2)``, whose rows are each rectangle's x and y axes."""
    cos = poses[..., 2].cos()
    sin = poses[..., 2].sin()
    return torch.stack([cos, sin, -sin, cos], -1).unflatten(-1, (2, 2))


def compute_half_extents(poses: Tensor, sizes: Tensor) -> Tensor:
    """Return ``(..., N, 2)``: half the size of each rectangle's axis-aligned bounding box."""
    return (_compute_axes(poses).abs() * sizes[..., None] / 2).sum(-2)


def compute_separations(poses: Tensor, sizes: Tensor) -> Tensor:
    """Return ``(..., N, N)``: the largest gap along a separating axis, with a large value on the diagonal.

    It is a lower bound of the true distance, and negative in a collision.
    """
    axes = _compute_axes(poses)
    offsets = poses[..., None, :, :2] - poses[..., :, None, :2]
    center_distances = (axes[..., :, None, :, :] * offsets[..., None, :]).sum(-1).abs()
    cosines = torch.einsum("...iad,...jbd->...ijab", axes, axes).abs()
    directed_gaps = (center_distances - sizes[:, None] / 2 - (cosines * sizes[:, None] / 2).sum(-1)).amax(-1)
    return torch.maximum(directed_gaps, directed_gaps.mT) + 1e3 * torch.eye(len(sizes))


def compute_overhang(poses: Tensor, sizes: Tensor, table_size: Tensor) -> Tensor:
    """Return ``(..., N)``: the signed distance by which each rectangle extends past a table centered at the origin."""
    return (poses[..., :2].abs() + compute_half_extents(poses, sizes) - table_size / 2).amax(-1)
