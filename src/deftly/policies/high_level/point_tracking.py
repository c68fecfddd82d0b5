"""Tracks a grid of points through a video, by dense Lucas-Kanade optical flow."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

GRID_SIZE = 12
ITERATION_COUNT = 3
DAMPING = 1e-4
"""Regularizes the flow to zero in textureless regions, where motion is not observable."""


def build_grid(row_count: int = GRID_SIZE, column_count: int = GRID_SIZE) -> Tensor:
    """Return the cell centers ``(row_count, column_count, 2)``, as x and y from -1 to 1 across the image."""
    y, x = ((2 * torch.arange(count) + 1) / count - 1 for count in (row_count, column_count))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def _sample_bilinear(maps: Tensor, coordinates: Tensor) -> Tensor:
    return functional.grid_sample(maps, coordinates, padding_mode="border", align_corners=False)


def _apply_box_filter(maps: Tensor, kernel_size: int) -> Tensor:
    for kernel in ((kernel_size, 1), (1, kernel_size)):
        maps = functional.avg_pool2d(maps, kernel, 1, [size // 2 for size in kernel], count_include_pad=False)
    return maps


def compute_flow(images: Tensor) -> Tensor:
    """Compute the optical flow from each image to the next, for motions of up to about three pixels per frame.

    Args:
        images: ``(T, H, W, 3)`` uint8.

    Returns:
        ``(T - 1, 2, H, W)``, in the coordinates of `build_grid`.
    """
    smoothed = _apply_box_filter(images.permute(0, 3, 1, 2) / 255, 3)
    sources = smoothed[:-1]
    targets = smoothed[1:]
    height, width = images.shape[1:3]
    dy, dx = torch.gradient(sources, dim=(2, 3))
    kernel_size = max(height, width) // GRID_SIZE | 1
    products = torch.stack([(a * b).mean(1) for a, b in ((dx, dx), (dx, dy), (dy, dy))], 1)
    xx, xy, yy = _apply_box_filter(products, kernel_size).unbind(1)  # the structure tensor
    xx = xx + DAMPING
    yy = yy + DAMPING
    flow = torch.zeros(len(sources), height, width, 2)
    for _ in range(ITERATION_COUNT):
        residual = sources - _sample_bilinear(targets, build_grid(height, width) + flow)
        products = torch.stack([(gradient * residual).mean(1) for gradient in (dx, dy)], 1)
        x, y = _apply_box_filter(products, kernel_size).unbind(1)
        update = torch.stack([(yy * x - xy * y) / width, (xx * y - xy * x) / height], -1)
        flow = flow + 2 * update / (xx * yy - xy**2)[..., None]
    return flow.permute(0, 3, 1, 2)


def compute_tracks(images: Tensor, step_offsets: Sequence[int]) -> Tensor:
    """Compute how far the grid points of each frame have moved after each of `step_offsets` steps.

    Args:
        images: ``(T, H, W, 3)`` uint8. The flow past the last image is zero.

    Returns:
        ``(T, GRID_SIZE, GRID_SIZE, len(step_offsets), 2)``, in the coordinates of `build_grid`.
    """
    frame_count = len(images)
    flows = torch.zeros(frame_count + max(step_offsets), 2, *images.shape[1:3])
    if frame_count > 1:
        flows[: frame_count - 1] = compute_flow(images)
    displacements = [torch.zeros(frame_count, GRID_SIZE, GRID_SIZE, 2)]
    for step in range(max(step_offsets)):
        flow = _sample_bilinear(flows[step : step + frame_count], build_grid() + displacements[-1])
        displacements.append(displacements[-1] + flow.permute(0, 2, 3, 1))
    return torch.stack([displacements[offset] for offset in step_offsets], 3)
