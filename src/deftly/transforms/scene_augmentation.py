"""Randomizes the lighting, the background and the clutter of camera images, without masks or a model.

The background is whatever has a color that fills much of nearly every frame, such as a table. It is recolored by
multiplication, like a change of albedo, so shadows and the edges of similarly colored objects stay visible.
Distractors are painted only on the background, so they never hide the robot or an object.
"""

import math
import re
from functools import cache

import torch
from torch import Tensor, nn

from deftly.randomness import sample_integers, sample_uniform

COLOR_SHIFT = 3
COLOR_LEVELS = 256 >> COLOR_SHIFT
"""Per channel, in the lookup table of background colors."""
FIT_FRAME_COUNT = 32
FIT_PIXEL_COUNT = 128
CHROMA_TOLERANCE = 0.1
"""Two colors are similar within this distance in log-chromaticity, or `BRIGHTNESS_TOLERANCE` in log-brightness."""
BRIGHTNESS_TOLERANCE = 0.5
COVERAGE_QUANTILE = 0.15
COVERAGE_RANGE = (0.05, 0.15)
"""A color's background weight rises from 0 to 1 as its coverage of a frame, at that quantile, crosses this range."""
EDITED_FRACTION = 0.6
"""Of the examples, at strength 1. Each of these gets a new background, and each distractor, with `EDIT_PROBABILITY`."""
EDIT_PROBABILITY = 0.7
DISTRACTOR_COUNT = 4
"""The most that an image has on average, and the number of their colors."""
DISTRACTOR_RADII = (0.015, 0.15)
"""As fractions of the image's width."""
RELIT_FRACTION = 0.8
LOG_BRIGHTNESS_RANGE = (-0.7, 0.5)
LOG_TINT = 0.22
LAYOUT_COUNT = 128
TEXTURE_LEVELS = 12
MASK_LEVELS = 8
MIN_STATIC_EDGE_FRACTION = 0.3
"""A camera is fixed if this fraction of its images' edges is also in their median over time."""
MOVING_CAMERA_KEY = re.compile("wrist|grip|hand", re.IGNORECASE)
"""Over a plain table, most edges of a camera on the robot are the gripper's, and so are constant too."""
MOVING_CAMERA_SHIFT_SCALE = 0.35
"""A camera on the robot is bolted to it, and large shifts would blur the last millimeters of a grasp."""


def compute_log_colors(colors: Tensor) -> Tensor:
    """Return the logarithm of `colors` in [0, 255] relative to mid-gray. The offset limits dark noise."""
    return (colors + 12).mul_(math.exp(-4.75)).log_()


def _embed_colors(colors: Tensor) -> Tensor:
    """Map `colors` ``(N, 3)`` to a space ``(N, 4)`` in which similar colors are within a distance of 1."""
    log_colors = compute_log_colors(colors)
    brightness = log_colors.mean(-1, keepdim=True)
    return torch.cat([(log_colors - brightness) / CHROMA_TOLERANCE, brightness / BRIGHTNESS_TOLERANCE], -1)


def compute_static_edge_fraction(frames: Tensor) -> float:
    """Return how much of the image gradients of `frames` ``(N, H, W, 3)`` is constant over time, from 0 to about 1."""
    gradients = torch.cat([frames.float().diff(dim=axis).flatten(1) for axis in (1, 2)], 1)
    return float(gradients.median(0).values.abs().mean() / (gradients.abs().mean() + 1e-6))


def _generate_texture(size: int, generator: torch.Generator) -> Tensor:
    """Return ``(size, size)`` in [0, 1]: noise of random scale, direction and edge sharpness."""
    angle, scale, stretch, sharpness, bias = torch.rand(5, generator=generator)
    frequencies = torch.fft.fftfreq(size, 1 / size)
    rotated = torch.complex(frequencies[:, None], frequencies) * torch.exp(1j * math.pi * angle)
    cutoff = 2 * 25**scale
    exponents = (rotated.real / cutoff).square() + (rotated.imag / cutoff * 8 ** (2 * stretch - 1).relu()).square()
    white_noise = torch.randn(size, size, generator=generator)
    noise = torch.fft.ifft2(exponents.clamp(max=30).neg().exp() * torch.fft.fft2(white_noise)).real
    return torch.sigmoid(((noise - noise.mean()) / noise.std() + 2 * bias - 1) * 12**sharpness)


@cache
def _generate_layouts(height: int, width: int) -> Tensor:
    """Return palette indices ``(LAYOUT_COUNT, 2H, 2W)``: a texture's levels, and after those, distractors' colors."""
    generator = torch.Generator().manual_seed(0)
    layouts = torch.empty(LAYOUT_COUNT, 2 * height, 2 * width, dtype=torch.uint8)
    rows, columns = (torch.arange(2 * size) / width for size in (height, width))
    for layout in layouts:
        texture = _generate_texture(2 * max(height, width), generator)[: 2 * height, : 2 * width]
        layout.copy_((texture * (TEXTURE_LEVELS - 1)).round())
        for index in range(round(4 * DISTRACTOR_COUNT * EDIT_PROBABILITY)):
            y, x, size, aspect, shape = torch.rand(5, generator=generator).tolist()
            radius = DISTRACTOR_RADII[0] * (DISTRACTOR_RADII[1] / DISTRACTOR_RADII[0]) ** size
            exponent = 2 if shape < 0.5 else 6  # a superellipse: round, or nearly rectangular
            row_terms = ((rows - 2 * y * height / width) / (radius * (0.6 + 0.8 * aspect))) ** exponent
            is_inside = row_terms[:, None] < 1 - ((columns - 2 * x) / radius) ** exponent
            layout.masked_fill_(is_inside, TEXTURE_LEVELS + index % DISTRACTOR_COUNT)
    return layouts


class SceneAugmentation(nn.Module):
    """Maps one camera's uint8 frames ``(B, F, H, W, 3)`` to float frames in [0, 255]. An example's frames match."""

    background_weights: Tensor
    background_color: Tensor
    shift_scale: Tensor

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.layouts: Tensor | None = None
        self.register_buffer("background_weights", torch.zeros(COLOR_LEVELS**3))
        self.register_buffer("background_color", torch.full((3,), 128.0))
        self.register_buffer("shift_scale", torch.ones(()))

    def fit_statistics(self, frames: Tensor, key: str = "") -> None:
        """Find the background's colors, and whether the camera `key` moves, from shuffled uint8 ``(N, H, W, 3)``."""
        is_fixed = compute_static_edge_fraction(frames[:FIT_FRAME_COUNT]) >= MIN_STATIC_EDGE_FRACTION
        self.shift_scale.fill_(1.0 if is_fixed and not MOVING_CAMERA_KEY.search(key) else MOVING_CAMERA_SHIFT_SCALE)
        pixels = frames[:FIT_FRAME_COUNT].flatten(1, 2)
        indices = torch.randperm(pixels.shape[1], generator=torch.Generator().manual_seed(0))[:FIT_PIXEL_COUNT]
        pixels = pixels[:, indices].float()
        levels = (torch.arange(COLOR_LEVELS) + 0.5) * 256 / COLOR_LEVELS
        table = _embed_colors(torch.cartesian_prod(levels, levels, levels))
        coverage = torch.stack([(torch.cdist(table, _embed_colors(row)) < 1).float().mean(1) for row in pixels])
        low, high = COVERAGE_RANGE
        self.background_weights.copy_(((coverage.quantile(COVERAGE_QUANTILE, 0) - low) / (high - low)).clamp(0, 1))
        weights = self.compute_mask(pixels.byte().flatten(0, 1)) + 1e-6
        self.background_color.copy_((weights @ pixels.flatten(0, 1) / weights.sum()).clamp(min=16))

    def compute_mask(self, frames: Tensor) -> Tensor:
        """Return the background weight ``(...)`` of each pixel of uint8 `frames` ``(..., 3)``."""
        return _look_up_colors(self.background_weights, frames)

    def _sample_uniform(self, generator: torch.Generator, *shape: int) -> Tensor:
        return sample_uniform(generator, *shape).to(self.background_color)

    def _sample_palettes(self, generator: torch.Generator, count: int) -> Tensor:
        """Return factors ``(count, TEXTURE_LEVELS + DISTRACTOR_COUNT, 3)`` that recolor the background."""
        color, gray, saturation = self._sample_uniform(generator, count, 2 + DISTRACTOR_COUNT, 5).split([3, 1, 1], -1)
        gains = 255 * torch.lerp(gray, color, saturation.sqrt()) / self.background_color
        first, second, distractors = gains.split([1, 1, DISTRACTOR_COUNT], 1)
        contrast, texture_chance, edit_chance = self._sample_uniform(generator, count, 1, 3).split(1, -1)
        levels = torch.linspace(0, 1, TEXTURE_LEVELS, device=gains.device)[:, None]
        texture = torch.where(texture_chance < EDIT_PROBABILITY, first + (second - first) * contrast * levels, 1)
        return torch.where(edit_chance < EDITED_FRACTION * self.strength, torch.cat([texture, distractors], 1), 1)

    def _sample_lights(self, generator: torch.Generator, count: int) -> Tensor:
        """Return factors ``(count, 3)``."""
        chance, brightness, tint = self._sample_uniform(generator, count, 5).split([1, 1, 3], 1)
        low, high = LOG_BRIGHTNESS_RANGE
        log_light = (low + (high - low) * brightness + LOG_TINT * (2 * tint - 1)) * (chance < RELIT_FRACTION)
        return (self.strength * log_light).exp()

    def forward(self, frames: Tensor, generator: torch.Generator) -> Tensor:
        # A pixel's gain is read from a small table, by its example, its layout's value and its background weight.
        batch_size, _, height, width, _ = frames.shape
        weights = torch.linspace(0, 1, MASK_LEVELS, device=frames.device)[:, None]
        palettes = self._sample_palettes(generator, batch_size)[:, :, None]
        gains = (1 + (palettes - 1) * weights) * self._sample_lights(generator, batch_size)[:, None, None]
        if self.layouts is None or self.layouts.device != frames.device:
            self.layouts = _generate_layouts(height, width).to(frames.device)
        crops = self.layouts.unfold(1, height, 1).unfold(2, width, 1)
        layouts = crops[*(sample_integers(generator, size, batch_size) for size in crops.shape[:3])]
        mask = _look_up_colors((self.background_weights * (MASK_LEVELS - 1)).round().int(), frames)
        offsets = torch.arange(batch_size, dtype=torch.int32, device=frames.device) * gains[0, ..., 0].numel()
        indices = mask.add_(layouts[:, None] * MASK_LEVELS).add_(offsets.view(-1, 1, 1, 1))
        return gains.view(-1, 3).index_select(0, indices.flatten()).view(frames.shape).mul_(frames).clamp_(max=255)


def _look_up_colors(table: Tensor, frames: Tensor) -> Tensor:
    """Return the entry ``(...)`` of `table` ``(COLOR_LEVELS³,)`` for each pixel of uint8 `frames` ``(..., 3)``."""
    red, green, blue = (frames >> COLOR_SHIFT).int().unbind(-1)
    indices = blue.add(green, alpha=COLOR_LEVELS).add_(red, alpha=COLOR_LEVELS**2)
    return table.index_select(0, indices.flatten()).view(indices.shape)
