"""Pixel-space diffusion models, sampled with deftly's solver: pretrained, or trained on the user's images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from deftly.data.cache import get_cache_directory
from deftly.diffusion import grids
from deftly.diffusion.config import DiffusionConfig
from deftly.diffusion.guides import build_inpainting_constraint, clip_estimate
from deftly.diffusion.model import DiffusionModel
from deftly.diffusion.parameterizations import Parameterization
from deftly.diffusion.samplers import DDIM
from deftly.diffusion.schedules import Process, VariancePreserving
from deftly.diffusion.solver import Solver
from deftly.diffusion.types import Denoiser, Estimate, NoiseLevel
from deftly.errors import InputError, require
from deftly.geometry.spaces import Euclidean
from deftly.models.backbones.unet_2d import UNet2D
from deftly.models.initialization import seed_initialization
from deftly.randomness import sample_integers
from deftly.runs.directory import RunDirectory
from deftly.specs import Array
from deftly.training.config import TrainingConfig
from deftly.training.trainer import Batch, train_or_load_model

RESOLUTION = 32
"""Size in pixels of the training crops, which are taken from images resized to `RESIZED_RESOLUTION`."""
RESIZED_RESOLUTION = 64
TRAINING_STEPS = 1500
MAX_IMAGE_COUNT = 20_000


@dataclass(frozen=True)
class PixelDiffusion:
    """A diffusion model of square images, whose samples are ``(B, resolution², 3)`` in [-1, 1]."""

    denoiser: Denoiser
    process: Process
    resolution: int

    @torch.no_grad()
    def inpaint(self, image: Array, keep_mask: Array, step_count: int, rng: np.random.Generator) -> Array:
        """Sample a uint8 image ``(resolution, resolution, 3)`` that equals `image` where `keep_mask` is True."""
        known_pixels = torch.tensor(image).reshape(1, -1, 3) / 127.5 - 1
        noise = torch.from_numpy(rng.standard_normal(known_pixels.shape, np.float32))
        solver = Solver(Euclidean(3), DDIM(), self.process.get_levels(grids.build_uniform_grid(step_count)))
        sample = solver.sample(
            clip_estimate(self.denoiser, 1),
            noise,
            build_inpainting_constraint(known_pixels, torch.tensor(keep_mask).reshape(1, -1, 1), noise),
        )
        require(sample.isfinite().all(), "The inpainting model produced non-finite pixels. Its weights may be corrupt.")
        return ((sample + 1) * 127.5).round().clamp(0, 255).byte().reshape(image.shape).numpy()


def load_pixel_model(directory: Path) -> PixelDiffusion:
    """Load a diffusers UNet2DModel that predicts noise on DDPM's linear or cosine schedule."""
    from diffusers import DDPMScheduler, UNet2DModel

    unet_directory, scheduler_directory = (
        next(path.parent for path in (directory / name, directory / subdirectory / name) if path.exists())
        for subdirectory, name in (("unet", "config.json"), ("scheduler", "scheduler_config.json"))
    )
    unet = UNet2DModel.from_pretrained(unet_directory, use_safetensors=True)
    unet = unet.eval().to(memory_format=torch.channels_last)
    resolution = unet.config.sample_size
    scheduler = DDPMScheduler.from_pretrained(scheduler_directory)
    prediction_type = scheduler.config.prediction_type
    require(
        prediction_type == "epsilon",
        f"{directory} has prediction_type {prediction_type!r}, but a pixel-space model must predict noise ('epsilon').",
    )
    process = VariancePreserving(scheduler.betas.double())

    def denoise(sample: Tensor, level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
        images = sample.unflatten(1, (resolution, resolution)).permute(0, 3, 1, 2)
        noise = unet(images, torch.tensor(level.t * len(scheduler.betas) - 1)).sample
        return Parameterization(process, "noise").compute_estimate(
            sample, noise.permute(0, 2, 3, 1).flatten(1, 2), level
        )

    return PixelDiffusion(denoise, process, resolution)


class _UnconditionalImageDiffusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.diffusion = DiffusionModel(
            UNet2D(RESOLUTION, 3, 0), Euclidean(3), DiffusionConfig(prediction="clean"), RESOLUTION**2, 0
        )

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        return self.diffusion.compute_loss(batch["images"], batch["images"][..., :0], generator).mean()


def _read_image(path: Path) -> Array:
    try:
        with Image.open(path, formats=("PNG", "JPEG")) as image:
            return np.asarray(ImageOps.fit(image.convert("RGB"), (RESIZED_RESOLUTION, RESIZED_RESOLUTION)))
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from None


def train_pixel_model(image_files: Sequence[Path], seed: int) -> PixelDiffusion:
    """Train on random crops of `image_files`. The run is cached, so the same call resumes or loads it."""
    image_count = len(image_files)
    require(image_count <= MAX_IMAGE_COUNT, f"There are {image_count:,} images; the limit is {MAX_IMAGE_COUNT:,}.")
    images = np.stack(list(map(_read_image, image_files)))
    # "pictures", "painters" and "painter" are part of the stored format of the cached run.
    run_config = {"pictures": hashlib.sha256(images.data).hexdigest()[:16], "steps": TRAINING_STEPS, "seed": seed}
    run = RunDirectory(get_cache_directory() / "painters" / "-".join(map(str, run_config.values())))
    crops = torch.from_numpy(images).unfold(1, RESOLUTION, 1).unfold(2, RESOLUTION, 1)

    def sample_batch(batch_size: int, generator: torch.Generator) -> Batch:
        rows, columns = sample_integers(generator, RESIZED_RESOLUTION - RESOLUTION + 1, batch_size, 2).T
        image_indices = sample_integers(generator, image_count, batch_size)
        return {"images": crops[image_indices, rows, columns].flatten(2).mT / 127.5 - 1}

    with seed_initialization(seed):
        model = _UnconditionalImageDiffusion()
    with run.lock("painter", run_config, {}):
        train_or_load_model(model, sample_batch, TrainingConfig(TRAINING_STEPS, 32, seed=seed), run)
    denoiser = model.diffusion.build_denoiser(torch.zeros(1, RESOLUTION**2, 0))
    return PixelDiffusion(denoiser, model.diffusion.process, RESOLUTION)
