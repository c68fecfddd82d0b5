"""Inpaints new backgrounds and objects into an episode, as in GenAug (Chen et al. 2023) and ROSIE (Yu et al. 2023).

One image is inpainted per episode, which avoids flicker, and each frame's preserved pixels are composited onto it.
"""

import re
from collections.abc import Iterator

import numpy as np

from deftly.augmentation.base import Augmenter, EpisodeCopy
from deftly.augmentation.config import RepaintConfig
from deftly.augmentation.inpainters import build_inpainter
from deftly.augmentation.masks import StoredMasks, build_mask_source
from deftly.data.dataset import Dataset
from deftly.errors import require, require_choice
from deftly.specs import Array


class RepaintAugmenter(Augmenter):
    preserves_rewards = True

    def __init__(self, source: Dataset, config: RepaintConfig, seed: int) -> None:
        require(source.cameras, f"{source.source} has no camera to repaint. For state vectors, use --method recover.")
        cameras = [source.aliases.get(key, key) for key in config.cameras] or source.cameras
        for camera in cameras:
            require_choice("camera", camera, source.cameras)
        self.source = source
        self.config = config
        self.old_name, _, self.new_name = (part.strip() for part in (config.change or "").partition("="))
        self.old_name_pattern = re.compile(rf"(?<!\w){re.escape(self.old_name)}(?!\w)", re.IGNORECASE)
        require(
            not config.change
            or not any(source.list_tasks())
            or any(map(self.old_name_pattern.search, source.list_tasks())),
            f"No instruction contains {self.old_name!r}, so --change cannot rewrite any. "
            f"The first is {''.join(source.tasks[:1])!r}.",
        )
        self.object_masks = {
            camera: build_mask_source(source, camera, config.object_masks) for camera in cameras if config.object_masks
        }
        self.foreground_masks = {
            camera: build_mask_source(source, camera, config.masks, config.background_points)
            for camera in cameras
            if config.prompts or not config.change
        }
        self.input_fingerprint = sum(
            masks.find_file(episode).stat().st_mtime_ns
            for masks in (*self.foreground_masks.values(), *self.object_masks.values())
            if isinstance(masks, StoredMasks) and masks.directory
            for episode in range(len(source))
        )
        self.inpainter = build_inpainter(config, seed)

    def create_copy(self, episode: int, global_copy_index: int, rng: np.random.Generator) -> EpisodeCopy:
        videos = {}
        for camera in self.foreground_masks | self.object_masks:
            images = (
                self._replace_background(camera, episode, global_copy_index, rng)
                if self.foreground_masks
                else self.source.iterate_images(camera, episode)
            )
            videos[camera] = self._replace_object(images, camera, episode, rng) if self.object_masks else images
        if not self.old_name:
            return EpisodeCopy(videos)
        tasks = [self.old_name_pattern.sub(lambda _: self.new_name, task) for task in self.source.read_tasks(episode)]
        return EpisodeCopy(videos, tasks=tasks)

    def _replace_background(
        self, camera: str, episode: int, global_copy_index: int, rng: np.random.Generator
    ) -> Iterator[Array]:
        masks = self.foreground_masks[camera]
        frames = masks.iterate_frames(episode)
        first_image, keep_mask = next(frames)
        for _, mask in frames:  # a pixel that is background in any frame must be inpainted
            keep_mask = keep_mask & mask
        prompts = self.config.prompts or ("",)
        prompt = prompts[global_copy_index % len(prompts)]
        background = self.inpainter(first_image, keep_mask, global_copy_index, prompt, rng)
        return (np.where(mask[..., None], image, background) for image, mask in masks.iterate_frames(episode))

    def _replace_object(
        self, images: Iterator[Array], camera: str, episode: int, rng: np.random.Generator
    ) -> Iterator[Array]:
        """Inpaint the object in the frame where its mask is largest, then translate that texture with the mask."""
        masks = self.object_masks[camera]
        reference_image, reference_mask = max(masks.iterate_frames(episode), key=lambda frame: frame[1].sum())
        if not reference_mask.any():
            yield from images
            return
        texture = self.inpainter(reference_image, ~reference_mask, 0, self.new_name, rng)
        texture = np.where(reference_mask[..., None], texture, texture[reference_mask].mean(0).astype(np.uint8))
        reference_centroid = np.argwhere(reference_mask).mean(0)
        for image, (_, mask) in zip(images, masks.iterate_frames(episode), strict=True):
            shift = (np.argwhere(mask).mean(0) - reference_centroid).round().astype(int) if mask.any() else (0, 0)
            yield np.where(mask[..., None], np.roll(texture, shift, (0, 1)), image)
