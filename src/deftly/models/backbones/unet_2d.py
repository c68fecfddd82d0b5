"""A small U-Net over square images, which the diffusion core treats as sequences of pixels."""

import torch
from torch import Tensor, nn

from deftly.models.layers import TimeEmbedding


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, time_dim: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.LayerNorm(width)
        self.time = nn.Linear(time_dim, width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        hidden = self.first(self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)) + self.time(time)[..., None, None]
        return x + self.second(nn.functional.silu(hidden))


class UNet2D(nn.Module):
    """Maps a sample ``(B, size², channels)``, a time and a context ``(B, size², context_channels)`` to a prediction.

    The prediction has the sample's shape. The first layer takes 2×2 patches, so that nothing is computed at full
    resolution. `size` is a multiple of 8.
    """

    def __init__(self, size: int, channels: int, context_channels: int, width: int = 32) -> None:
        super().__init__()
        self.size = size
        widths = (width, 3 * width // 2, 2 * width)
        self.time = nn.Sequential(TimeEmbedding(width), nn.SiLU())
        channel_pairs = list(zip((channels + context_channels, *widths), widths, strict=False))
        self.downs = nn.ModuleList(nn.Conv2d(shallow, deep, 2, 2) for shallow, deep in channel_pairs)
        self.ups = nn.ModuleList(nn.Conv2d(deep, 4 * shallow, 1) for shallow, deep in channel_pairs[1:])
        self.falling = nn.ModuleList(_ResidualBlock(level_width, width) for level_width in widths)
        self.rising = nn.ModuleList(_ResidualBlock(level_width, width) for level_width in widths)
        self.whole = nn.Linear(widths[-1], widths[-1])
        self.head = nn.Conv2d(width, 4 * channels, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, sample: Tensor, time: Tensor, context: Tensor) -> Tensor:
        x = torch.cat([sample, context], -1).unflatten(1, (self.size, self.size)).permute(0, 3, 1, 2)
        time = self.time(time)
        skips = []
        for down, block in zip(self.downs, self.falling, strict=True):
            skips.append(x := block(down(x), time))
        x = self.rising[-1](x + self.whole(x.mean((2, 3)))[..., None, None], time)
        for level in reversed(range(len(self.ups))):
            x = self.rising[level](skips[level] + nn.functional.pixel_shuffle(self.ups[level](x), 2), time)
        return nn.functional.pixel_shuffle(self.head(x), 2).permute(0, 2, 3, 1).flatten(1, 2)
