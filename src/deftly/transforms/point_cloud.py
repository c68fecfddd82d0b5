"""Crops and subsamples point clouds."""

import torch
from torch import Tensor, nn

from deftly.constants import get_constant
from deftly.geometry.cameras import Intrinsics
from deftly.transforms.sensor_spec import SensorSpec


class CropAndSamplePoints(nn.Module):
    """Maps point clouds ``(B, N, C)``, or depth maps, to a fixed number of valid points within the sensor's bounds.

    If there are too few, they repeat.
    """

    rays: Tensor | None
    order: Tensor

    def __init__(self, sensor: SensorSpec) -> None:
        super().__init__()
        self.point_count = sensor.preprocessed_shape[0]
        self.bounds = sensor.bounds
        rays = None if sensor.intrinsics is None else Intrinsics(*sensor.intrinsics).compute_rays(*sensor.shape[:2])
        self.register_buffer("rays", None if rays is None else torch.from_numpy(rays).flatten(0, 1), persistent=False)
        # The golden-ratio sequence has low discrepancy, so every prefix of this order covers the input evenly.
        size = sensor.shape[0] if self.rays is None else len(self.rays)
        order = (torch.arange(size, dtype=torch.float64) * (5**0.5 - 1) / 2).frac().argsort()
        self.register_buffer("order", order if size > self.point_count else torch.arange(size), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        points = frames if self.rays is None else frames.flatten(1)[..., None].clamp(min=0) * self.rays
        points = points.index_select(1, self.order)
        positions = points[..., :3]
        is_valid = (points.abs() < torch.inf).all(-1) & (positions != 0).any(-1)
        if self.bounds is not None:
            low = get_constant(self.bounds[:3], positions)
            high = get_constant(self.bounds[3:], positions)
            is_valid &= ((positions >= low) & (positions <= high)).all(-1)
        priorities = is_valid * torch.arange(len(self.order), 0, -1, device=frames.device).float()
        indices = priorities.topk(self.point_count).indices
        valid_count = is_valid.sum(1, keepdim=True)
        indices = indices.gather(1, torch.arange(self.point_count, device=frames.device) % valid_count.clamp(min=1))
        sampled = points.gather(1, indices[..., None].expand(-1, -1, points.shape[2]))
        return torch.where(valid_count[..., None] > 0, sampled, 0)
