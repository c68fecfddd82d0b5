"""Renders the encoders' inputs, so that a wrong crop or a blank camera is noticed before training ends."""

from collections.abc import Mapping

import torch
from torch import Tensor

from deftly.models.encoders.observation import ObservationEncoder
from deftly.specs import Array

PREVIEW_COUNT = 4


@torch.no_grad()
def render_preview(encoder: ObservationEncoder, frames: Mapping[str, Tensor], state: Tensor) -> dict[str, list[Array]]:
    """Return, for each sensor, a few inputs as in inference, followed by the same inputs with augmentation.

    Each is an image ``(H, W, 3)`` in [0, 1], or a point cloud ``(N, 3)``.
    """
    previews = {}
    for sensor_encoder in encoder.list_encoders():
        sensor = sensor_encoder.sensor
        if sensor.modality.kind == "text":
            continue
        inputs = (frames[sensor.name][:PREVIEW_COUNT], state[:PREVIEW_COUNT])
        original = sensor_encoder.normalize_frames(*inputs, None)[:, -1]
        augmented = sensor_encoder.normalize_frames(*inputs, torch.Generator().manual_seed(0))[:, -1]
        if sensor.is_cloud:
            panels = [*original[..., :3], *augmented[..., :3]]
        elif sensor.is_frozen:  # the tokens' first three principal components, as RGB
            panels = list(original @ torch.linalg.svd(original.flatten(0, -2), full_matrices=False).Vh[:3].T)
        else:
            panels = list(torch.cat([original, augmented]).permute(0, 2, 3, 1))
        if not sensor.is_cloud:
            low, high = torch.stack(panels).aminmax()
            panels = [(panel - low) / (high - low + 1e-12) for panel in panels]
        previews[sensor.name] = [panel.numpy() for panel in panels]
    return previews
