"""Downsamples images and depth maps."""

import torch
from torch import Tensor, nn

from deftly.transforms.sensor_spec import SensorSpec, get_downsample_factor


def _sum_blocks(frames: Tensor, factor: int) -> Tensor:
    """Sum each `factor`×`factor` block of `frames` ``(B, H, W, C)``, center-cropped to a multiple of `factor`."""
    _, height, width, channels = frames.shape
    rows = height // factor
    columns = width // factor
    if height % factor or width % factor:
        top = height % factor // 2
        left = width % factor // 2
        frames = frames[:, top : top + rows * factor, left : left + columns * factor]
    row_sums = frames.reshape(-1, factor, columns * factor * channels).float().sum(1)
    sum_matrix = torch.eye(channels, device=frames.device).repeat(factor, 1)  # much faster than a strided sum
    return (row_sums.view(-1, factor * channels) @ sum_matrix).view(-1, rows, columns, channels)


class Downsample(nn.Module):
    """Averages blocks of pixels. Images stay uint8. Missing depths are excluded, and a block of only those is 0."""

    def __init__(self, sensor: SensorSpec) -> None:
        super().__init__()
        self.factor = get_downsample_factor(sensor.shape, sensor.size)
        self.shape = sensor.shape[:2]
        self.is_depth = sensor.modality.kind == "depth"

    def forward(self, frames: Tensor) -> Tensor:
        if self.is_depth:
            depth = frames.reshape(-1, *self.shape, 1)
            is_valid = (depth.abs() < torch.inf) & (depth != 0)
            sums = _sum_blocks(torch.where(is_valid, depth, 0), self.factor)
            return sums / _sum_blocks(is_valid, self.factor).clamp(min=1)
        if self.factor == 1:
            return frames
        # Integer sums are exact, and the offset makes rounding independent of the last bit of the division.
        return ((_sum_blocks(frames, self.factor) + (self.factor**2 // 2 + 0.5)) / self.factor**2).to(torch.uint8)
