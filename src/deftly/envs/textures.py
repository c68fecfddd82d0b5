"""Procedural table textures. Each is periodic, so that it tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from deftly.specs import Array

TEXTURE_SIZE = 128
TILES_PER_METER = 4.0
Color = tuple[float, float, float]

_ROWS, _COLUMNS = np.indices((TEXTURE_SIZE, TEXTURE_SIZE)) / TEXTURE_SIZE


def _generate_noise(row_frequency: float, column_frequency: float) -> Array:
    """Return low-pass filtered noise ``(size, size)`` of unit variance. The cutoffs are in cycles per tile."""
    frequencies = np.fft.fftfreq(TEXTURE_SIZE, 1 / TEXTURE_SIZE)
    gains = np.exp(-np.square(frequencies[:, None] / row_frequency) - np.square(frequencies / column_frequency))
    noise = np.fft.ifft2(gains * np.fft.fft2(np.random.default_rng(0).standard_normal(_ROWS.shape))).real
    return (noise - noise.mean()) / noise.std()


_PATTERNS: dict[str, Callable[[], Array]] = {
    "grain": lambda: 0.5 + 0.25 * _generate_noise(24, 2),
    "checks": lambda: (np.floor(4 * _ROWS) + np.floor(4 * _COLUMNS)) % 2,
    "stripes": lambda: np.floor(8 * _ROWS) % 2,
    "clouds": lambda: 0.5 + 0.3 * _generate_noise(4, 4),
    "veins": lambda: np.exp(-4 * np.abs(_generate_noise(3, 3))),
    "gingham": lambda: (np.floor(12 * _ROWS) % 2 + np.floor(12 * _COLUMNS) % 2) / 2,
    "speckles": lambda: 0.5 + 0.5 * _generate_noise(20, 20),
    "grid": lambda: np.maximum(8 * _ROWS % 1 < 0.1, 8 * _COLUMNS % 1 < 0.1),
    "planks": lambda: np.maximum(0.4 + 0.2 * _generate_noise(1.5, 16), 3 * _COLUMNS % 1 < 0.05),
}


@dataclass(frozen=True)
class Texture:
    """A pattern that blends two RGB colors in [0, 1]."""

    pattern: str
    first_color: Color
    second_color: Color

    def add_material(self, spec: Any, name: str) -> None:
        """Add this texture to the `mujoco.MjSpec` as the material `name`."""
        import mujoco

        weights = np.clip(_PATTERNS[self.pattern](), 0, 1)[..., None]
        pixels = 255 * ((1 - weights) * np.array(self.first_color) + weights * np.array(self.second_color))
        texture = spec.add_texture(
            name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=TEXTURE_SIZE, height=TEXTURE_SIZE, nchannel=3
        )
        texture.data = pixels.astype(np.uint8).tobytes()
        material = spec.add_material(name=name, texuniform=True, texrepeat=[2 * TILES_PER_METER] * 2, specular=0.1)
        material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
