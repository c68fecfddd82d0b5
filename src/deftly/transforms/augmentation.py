"""Batched data augmentation, sampled independently for each example.

Frames are ``(B, F, ...)``, and the F frames of one example get the same augmentation. The default `strength` is 1.
"""

import torch
from torch import Tensor

from deftly.randomness import sample_integers, sample_normal, sample_uniform

MAX_SHIFT_FRACTION = 0.03
"""Of the image's longer side."""
GAIN_JITTER = 0.15
TINT_JITTER = 0.04
OFFSET_JITTER = 0.05
POINT_JITTER_STD = 0.01
"""In standard deviations of the point cloud."""
KEPT_POINT_FRACTION = 0.5


def shift_images(frames: Tensor, generator: torch.Generator, strength: float, scale: Tensor | None = None) -> Tensor:
    """Translate `frames` ``(B, F, H, W, C)`` by whole pixels, with edge padding, to simulate a displaced camera.

    `scale` is a scalar from 0 to 1 that multiplies the shifts. As a tensor, it is never read on the host.
    """
    batch_size, frame_count, height, width, channels = frames.shape
    if not (max_shift := round(strength * MAX_SHIFT_FRACTION * max(height, width))):
        return frames
    corners = sample_integers(generator, 2 * max_shift + 1, batch_size, 2).to(frames.device)
    top, left = (corners if scale is None else ((corners - max_shift) * scale).round().long() + max_shift).unbind(1)
    pad_shape = (-1, -1, -1, max_shift, -1)
    padded = torch.cat([frames[:, :, :, :1].expand(pad_shape), frames, frames[:, :, :, -1:].expand(pad_shape)], 3)
    # Each output row is contiguous in memory, so whole rows are gathered instead of pixels.
    rows = (torch.arange(height, device=frames.device) + top[:, None] - max_shift).clamp(0, height - 1)[:, None]
    rows = rows + height * torch.arange(batch_size * frame_count, device=frames.device).view(batch_size, frame_count, 1)
    starts = (rows * (width + 2 * max_shift) + left[:, None, None]) * channels
    return padded.flatten().unfold(0, width * channels, 1).index_select(0, starts.flatten()).view(frames.shape)


def sample_color_jitter(batch_size: int, generator: torch.Generator, strength: float) -> tuple[Tensor, Tensor]:
    """Return a gain ``(B, 3)`` and an offset ``(B, 1)`` for colors in [0, 1]."""
    gain, offset, tint = (strength * (2 * sample_uniform(generator, batch_size, 5) - 1)).split([1, 1, 3], 1)
    return 1 + GAIN_JITTER * gain + TINT_JITTER * tint, OFFSET_JITTER * offset


def drop_points(clouds: Tensor, generator: torch.Generator, strength: float) -> Tensor:
    """Return a random subset of the points of normalized `clouds` ``(B, F, N, C)``, with Gaussian jitter."""
    batch_size, frame_count, point_count, channels = clouds.shape
    if not strength:
        return clouds
    kept_count = min(max(round(point_count * KEPT_POINT_FRACTION), 128), point_count)
    indices = sample_uniform(generator, batch_size, point_count).topk(kept_count).indices.to(clouds.device)
    clouds = clouds.gather(2, indices[:, None, :, None].expand(-1, frame_count, -1, channels))
    return clouds + strength * POINT_JITTER_STD * sample_normal(generator, *clouds.shape).to(clouds)
