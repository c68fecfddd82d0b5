"""The temporal U-Net of Diffuser (Janner et al. 2022), with Diffusion Policy's FiLM (Chi et al. 2023).

Activations are ``(B, T, C)``, and each convolution is one matrix product over stacked windows. On a
CPU that is much faster than a convolution kernel for sequences this short.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from deftly.diffusion.types import Conditioning, get_context_vector
from deftly.models.backbones.config import GROUP_COUNT
from deftly.models.layers import TimeEmbedding, build_mlp

KERNEL_SIZE = 5
MAX_CONDITION_DIM = 128


class Convolution(nn.Linear):
    """A zero-padded convolution along `length` positions."""

    windows: Tensor

    def __init__(self, length: int, input_dim: int, output_dim: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__(kernel_size * input_dim, output_dim)
        # A row per tap of each output, with a 1 at the position that it reads. Multiplying by it
        # pads, strides and stacks in one operation, forward and backward.
        taps = torch.arange(0, length, stride)[:, None] + torch.arange(kernel_size) - kernel_size // 2
        self.register_buffer("windows", (taps.view(1, -1, 1) == torch.arange(length)).float(), persistent=False)
        self.length = len(taps)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # onnxruntime broadcasts without a copy
            stacked = self.windows @ x
        else:
            stacked = torch.bmm(self.windows.to(x.dtype).expand(x.shape[0], -1, -1), x)
        return super().forward(stacked.reshape(-1, self.in_features)).view(-1, self.length, self.out_features)


class ConvolutionBlock(nn.Module):
    """Convolution, GroupNorm, SiLU."""

    def __init__(self, length: int, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.convolution = Convolution(length, input_dim, output_dim, KERNEL_SIZE)
        self.norm = nn.GroupNorm(GROUP_COUNT, output_dim)

    def forward(self, x: Tensor) -> Tensor:
        # Viewed as a channels-last image, the tensor is normalized without a copy.
        image = self.convolution(x).unsqueeze(1).permute(0, 3, 1, 2)
        return functional.silu(self.norm(image).permute(0, 2, 3, 1).squeeze(1))


class ResidualBlock(nn.Module):
    def __init__(self, length: int, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.first = ConvolutionBlock(length, input_dim, output_dim)
        self.second = ConvolutionBlock(length, output_dim, output_dim)
        self.skip = nn.Identity() if input_dim == output_dim else nn.Linear(input_dim, output_dim)

    def forward(self, x: Tensor, film: Iterator[Tensor]) -> Tensor:
        scale = next(film)
        shift = next(film)
        return self.second(torch.addcmul(shift, self.first(x), 1 + scale)) + self.skip(x)


class Stage(nn.Module):
    def __init__(self, length: int, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.first = ResidualBlock(length, input_dim, output_dim)
        self.second = ResidualBlock(length, output_dim, output_dim)
        self.film_sizes = [output_dim] * 4

    def forward(self, x: Tensor, film: Iterator[Tensor]) -> Tensor:
        return self.second(self.first(x, film), film)


class TemporalUNet(nn.Module):
    def __init__(self, length: int, input_dim: int, output_dim: int, width: int, depth: int) -> None:
        super().__init__()
        self.length = length
        self.padding = -length % 2 ** (depth - 1)
        levels = [((length + self.padding) // 2**level, width * 2**level) for level in range(depth)]
        up_levels = list(pairwise(levels[::-1]))
        down = [Stage(size, channels // 2 if channels > width else input_dim, channels) for size, channels in levels]
        middle = Stage(*levels[-1], levels[-1][1])
        up = [Stage(size, 2 * deep, shallow) for (size, deep), (_, shallow) in up_levels]
        self.down = nn.ModuleList(down)
        self.middle = middle
        self.up = nn.ModuleList(up)
        self.halve = nn.ModuleList(Convolution(size, channels, channels, 3, stride=2) for size, channels in levels[:-1])
        # Upsampling: each position produces two outputs, from itself and its neighbors.
        self.redouble = nn.ModuleList(
            Convolution(size, shallow, 2 * shallow, 3) for (size, _), (_, shallow) in up_levels
        )
        self.head = nn.Sequential(ConvolutionBlock(*levels[0], width), nn.Linear(width, output_dim))

        # One layer computes every block's scale and shift, in the order that they are used.
        self.film_sizes = [size for stage in (*down, middle, *up) for size in stage.film_sizes]
        condition_dim = min(2 * width, MAX_CONDITION_DIM)
        self.time = TimeEmbedding(width)
        self.film = nn.Sequential(
            build_mlp(width, 4 * condition_dim, condition_dim),
            nn.SiLU(),
            nn.Linear(condition_dim, sum(self.film_sizes)),
        )

    def forward(self, sample: Tensor, time: Tensor, context: Conditioning) -> Tensor:
        film = iter(self.film(self.time(time) + get_context_vector(context)).unsqueeze(1).split(self.film_sizes, -1))
        skips = [self.down[0](functional.pad(sample, (0, 0, 0, self.padding)), film)]
        for downsample, stage in zip(self.halve, self.down[1:], strict=True):
            skips.append(stage(downsample(skips[-1]), film))
        x = self.middle(skips[-1], film)
        for stage, upsample in zip(self.up, self.redouble, strict=True):
            x = upsample(stage(torch.cat([x, skips.pop()], -1), film)).unflatten(2, (2, -1)).flatten(1, 2)
        # The full-resolution skip is added, so that the output can depend on the noise at every position.
        return self.head(x + skips.pop())[:, : self.length]
