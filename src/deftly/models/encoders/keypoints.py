"""The default image encoder: keypoints at two resolutions, from log-colors."""

import torch
from torch import Tensor, nn

from deftly.models.encoders.image import SpatialSoftmax
from deftly.transforms.scene_augmentation import compute_log_colors

BRIGHTNESS_WEIGHT = 0.2
"""Of a pixel's log-brightness, relative to its chromaticity, which varies far less with lighting and shadows."""
SHARPNESS = 4.0
"""Multiplies the keypoints' logits, so that one which covers a single cell can soon outweigh all others."""
FINE_CHANNELS = 32
COARSE_CHANNELS = 64


class KeypointCNN(nn.Module):
    """Maps images ``(B, 3, H, W)`` in [0, 255] to a pooled vector, and to one token per 8×8 pixels.

    The fine keypoints see only 4×4 pixels, so they locate small objects by color, and cannot memorize a scene. The
    coarse ones see shapes. With `instruction_dim`, an instruction modulates both by FiLM (Perez et al. 2018).
    """

    takes_raw_colors = True

    def __init__(self, instruction_dim: int = 0) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 2, 2)
        self.fine = nn.Conv2d(16, FINE_CHANNELS, 2, 2)
        self.coarse = nn.Conv2d(FINE_CHANNELS, COARSE_CHANNELS, 3, 2, 1)
        self.block = nn.Sequential(
            nn.Conv2d(COARSE_CHANNELS, COARSE_CHANNELS, 3, 1, 1, groups=COARSE_CHANNELS),
            nn.Conv2d(COARSE_CHANNELS, COARSE_CHANNELS, 1),
        )
        self.fine_keypoints = SpatialSoftmax(FINE_CHANNELS, keypoint_count=8, value_count=1, sharpness=SHARPNESS)
        self.coarse_keypoints = SpatialSoftmax(COARSE_CHANNELS, keypoint_count=16, value_count=1, sharpness=SHARPNESS)
        for layer in (self.stem, self.fine, self.coarse):
            nn.init.kaiming_normal_(layer.weight)
        self.film = nn.Linear(instruction_dim, 2 * FINE_CHANNELS) if instruction_dim else None

    def forward(self, images: Tensor, instruction: Tensor | None = None) -> tuple[Tensor, Tensor]:
        # Attenuating the brightness is linear, so it is applied to the kernel instead of to every pixel.
        kernel = 3 * (self.stem.weight - (1 - BRIGHTNESS_WEIGHT) * self.stem.weight.mean(1, keepdim=True))
        fine = self.fine(nn.functional.conv2d(compute_log_colors(images), kernel, self.stem.bias, 2).relu_())
        if self.film is not None:
            scale, shift = self.film(instruction)[..., None, None].chunk(2, 1)
            fine = torch.addcmul(shift, fine, 1 + scale)
        fine = fine.relu_()
        coarse = self.coarse(fine).relu_()
        tokens = (coarse + self.block(coarse).relu_()).permute(0, 2, 3, 1)
        return torch.cat([self.fine_keypoints(fine.permute(0, 2, 3, 1)), self.coarse_keypoints(tokens)], 1), tokens
