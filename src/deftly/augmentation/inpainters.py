"""Inpainters generate the pixels of an image that a mask does not preserve."""

from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from deftly.augmentation.config import RepaintConfig
from deftly.data.feature import resize_image
from deftly.errors import InputError, require, require_extra
from deftly.files import read_json
from deftly.hub import get_diffusers_directory
from deftly.specs import Array

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_CACHED_BACKGROUNDS = 2000


class Inpainter(Protocol):
    def __call__(self, image: Array, keep_mask: Array, copy_index: int, prompt: str, rng: np.random.Generator) -> Array:
        """Generate a uint8 image ``(H, W, 3)``, onto which the caller composites the preserved pixels.

        Args:
            image: uint8 ``(H, W, 3)``.
            keep_mask: ``(H, W)``, True for the preserved pixels.
            copy_index: Enumerates the copies of all episodes.
            prompt: Describes what to generate. Only a pipeline uses it.
            rng: The random number generator of this copy.
        """


def _tile_texture(texture: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Tile a random crop of the square `texture` over an image of `shape`, with a random scale, rotation and tint."""
    crop_size = max(int(len(texture) * 2 ** -rng.uniform(0, 2.5)), 2)
    top, left = rng.integers(len(texture) - crop_size + 1, size=2)
    period = max(shape[:2]) * 2 ** -rng.uniform(0, 3.5)
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else 0
    rows, columns = np.indices(shape[:2]) + rng.uniform(0, period, (2, 1, 1))
    grid = np.stack([rows * np.cos(angle) + columns * np.sin(angle), columns * np.cos(angle) - rows * np.sin(angle)])
    crop_rows, crop_columns = (grid / period * crop_size).astype(int) % crop_size
    tiled = texture[top + crop_rows, left + crop_columns][..., rng.permutation(3)].astype(np.float32)
    mean = tiled.mean((0, 1))
    return ((tiled - mean) * rng.uniform(0.3, 2) + mean + rng.normal(15, 45, 3)).clip(0, 255).astype(np.uint8)


def generate_texture(image: Array, keep_mask: Array, copy_index: int, prompt: str, rng: np.random.Generator) -> Array:
    """The baseline `Inpainter`, which uses no model: random colors with a random amount of blur."""
    size = int(rng.integers(2, 17))
    noise = rng.integers(256, size=(size, size, 3), dtype=np.uint8)
    return _tile_texture(resize_image(noise, (32, 32)), image.shape, rng)


class PixelSpaceInpainter:
    """Samples a pixel-space model. Its resolution is low, so the sample is either upscaled or tiled over the image.

    Args:
        source: The directory of a pretrained model, or the image files to train one on.
    """

    def __init__(self, source: Path | list[Path], config: RepaintConfig, seed: int) -> None:
        self.source = source
        self.config = config
        self.seed = seed
        self.cache: dict[tuple[int, bytes], Array] = {}

    @cached_property
    def model(self) -> Any:
        from deftly.augmentation import pixel_models

        if isinstance(self.source, Path):
            return pixel_models.load_pixel_model(self.source)
        return pixel_models.train_pixel_model(self.source, self.seed)

    def __call__(self, image: Array, keep_mask: Array, copy_index: int, prompt: str, rng: np.random.Generator) -> Array:
        size = (self.model.resolution,) * 2
        background_count = self.config.background_count
        resized_mask = resize_image(np.dstack([255 * keep_mask.astype(np.uint8)] * 3), size)[..., 0] == 255
        # A background that several copies share is not conditioned on any of them.
        known_mask = resized_mask & (background_count is None)
        known_pixels = resize_image(image, size) * known_mask[..., None]
        background_index = copy_index % background_count if background_count else copy_index
        cache_key = (background_index, known_pixels.tobytes())
        if (background := self.cache.get(cache_key)) is None:
            background_rng = np.random.default_rng([self.seed, background_index, 1])
            background = self.model.inpaint(known_pixels, known_mask, self.config.paint_steps, background_rng)
            if background_count and len(self.cache) < MAX_CACHED_BACKGROUNDS:
                self.cache[cache_key] = background
        if background_index == copy_index and rng.random() < 0.5:
            return resize_image(background, image.shape[:2])
        return _tile_texture(background, image.shape, rng)


class PipelineInpainter:
    """Runs a diffusers inpainting pipeline at its native resolution."""

    def __init__(self, directory: Path, step_count: int) -> None:
        from diffusers import AutoPipelineForInpainting

        from deftly.devices import get_accelerator

        try:
            pipeline = AutoPipelineForInpainting.from_pretrained(directory, use_safetensors=True)
            self.pipeline = pipeline.to(get_accelerator())
        except (OSError, ValueError) as error:
            raise InputError(
                f"{directory} is not an inpainting pipeline with safetensors weights: {str(error)[:300]}"
            ) from None
        self.pipeline.set_progress_bar_config(disable=True)
        self.step_count = step_count

    def __call__(self, image: Array, keep_mask: Array, copy_index: int, prompt: str, rng: np.random.Generator) -> Array:
        import torch
        from PIL import Image

        output = self.pipeline(
            prompt=prompt,
            image=Image.fromarray(image),
            mask_image=Image.fromarray(~keep_mask).convert("L"),
            num_inference_steps=self.step_count,
            generator=torch.Generator().manual_seed(int(rng.integers(2**32))),
        )
        return resize_image(np.asarray(output.images[0].convert("RGB")), image.shape[:2])


def build_inpainter(config: RepaintConfig, seed: int) -> Inpainter:
    """Build `config.inpainting_model`. A pipeline requires a prompt, and every other inpainter rejects one."""
    name = config.inpainting_model
    local_path = Path(name).expanduser()
    has_prompt = bool(config.prompts or config.change)
    prompt_error = (
        f"{name} is not text-conditioned. "
        "--prompts and --change require a diffusers inpainting pipeline as --inpainting-model."
    )
    if name == "textures":
        require(not has_prompt, prompt_error)
        return generate_texture
    if local_path.is_dir() and not (local_path / "model_index.json").exists():
        image_files = sorted(path for path in local_path.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
        require(image_files, f"{local_path} contains neither PNG or JPEG images nor a diffusers model.")
        require(not has_prompt, prompt_error)
        return PixelSpaceInpainter(image_files, config, seed)
    require_extra("diffusers", "augment")
    directory = get_diffusers_directory(name)
    if read_json(directory / "model_index.json").get("unet", [None])[-1] == "UNet2DModel":
        require(not has_prompt, prompt_error)
        return PixelSpaceInpainter(directory, config, seed)
    require(has_prompt, f"{name} is text-conditioned, and requires --prompts or --change.")
    return PipelineInpainter(directory, config.paint_steps)
