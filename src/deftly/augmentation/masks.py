"""Masks of the pixels that inpainting must preserve. True marks a preserved pixel."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from pathlib import Path

import numpy as np
from PIL import Image

from deftly.data.dataset import Dataset
from deftly.errors import InputError, require
from deftly.geometry.cameras import farthest_points
from deftly.specs import Array

COLOR_TOLERANCE = 10
"""Two colors match if no channel differs by more than this, out of 255."""
MIN_BACKGROUND_FRACTION = 0.15
"""A color that covers this fraction of the image is background. A marker or a bin covers less, and is preserved."""
BACKGROUND_EPISODE_COUNT = 40
"""The maximum number of episodes from which a static background is estimated."""


def _get_short_name(key: str) -> str:
    return re.split(r"[./]", key)[-1]


class MaskSource:
    """The masks of one camera."""

    def iterate_frames(self, episode: int) -> Iterator[tuple[Array, Array]]:
        """Yield each image ``(H, W, 3)`` of `episode` with its boolean mask ``(H, W)``."""
        raise NotImplementedError


class StoredMasks(MaskSource):
    """Reads masks from `directory`, or from the feature CAMERA_mask if it is None. Nonzero pixels are preserved."""

    def __init__(self, dataset: Dataset, camera: str, directory: Path | None) -> None:
        self.dataset = dataset
        self.camera = camera
        self.directory = directory
        feature_name = f"{_get_short_name(camera)}_mask"
        self.key = next((key for key in dataset.shapes if _get_short_name(key) == feature_name), None)
        require(directory or self.key, f"The dataset has no feature {feature_name}. Record it with collect --obs.")

    def find_file(self, episode: int) -> Path:
        assert self.directory is not None
        index = self.dataset.chosen[episode] if self.dataset.chosen else episode
        names = [stem + suffix for stem in (str(index), f"{index:06d}", "all") for suffix in (".npy", ".png")]
        cameras = (self.camera, _get_short_name(self.camera))
        candidates = [self.directory / camera / name for name in names for camera in cameras]
        for path in candidates:
            if path.is_file():
                return path
        raise InputError(f"The mask {candidates[1]} does not exist, nor a .png of that name, nor all.png next to it.")

    def read_masks(self, episode: int) -> Array:
        """Return ``(T, H, W)``, or one mask ``(H, W)`` for all frames."""
        location = self.key if self.directory is None else self.find_file(episode)
        try:
            if not isinstance(location, Path):
                masks = self.dataset.read(location or "", episode)
            elif location.suffix == ".npy":
                masks = np.load(location, mmap_mode="r", allow_pickle=False)
            else:
                masks = np.asarray(Image.open(location).convert("RGB")).max(-1)
        except (ValueError, OSError, EOFError) as error:
            raise InputError(f"The mask {location} cannot be read: {error}") from None
        expected_shape = (int(self.dataset.lengths[episode]), *self.dataset.shapes[self.camera][:2])
        require(
            masks.shape in (expected_shape, expected_shape[1:]),
            f"The mask {location} has the shape {masks.shape}, but {self.dataset.label(episode)} of {self.camera} "
            f"requires {expected_shape}, or {expected_shape[1:]} for all its frames.",
        )
        return masks

    def validate_masks(self) -> None:
        """Raise `InputError` for a missing or invalid mask, which would otherwise stop the job partway."""
        for episode in range(len(self.dataset) if self.directory else 1):
            self.read_masks(episode)

    def iterate_frames(self, episode: int) -> Iterator[tuple[Array, Array]]:
        masks = self.read_masks(episode)
        images = self.dataset.iterate_images(self.camera, episode)
        for image, mask in zip(images, masks if masks.ndim == 3 else repeat(masks), strict=False):
            yield image, mask != 0


def _match_colors(first: Array, second: Array) -> Array:
    """Return where two uint8 images ``(..., 3)`` agree within `COLOR_TOLERANCE`."""
    difference = np.maximum(first, second) - np.minimum(first, second)
    return np.maximum(np.maximum(difference[..., 0], difference[..., 1]), difference[..., 2]) <= COLOR_TOLERANCE


def _find_uniform_regions(image: Array) -> Array:
    """Return a mask ``(H, W)`` of the pixels whose color covers at least `MIN_BACKGROUND_FRACTION` of `image`."""
    mask = np.zeros(image.shape[:2], bool)
    for _ in range(int(1 / MIN_BACKGROUND_FRACTION)):
        if mask.all():
            break
        color_bins = (image[~mask] // 16).astype(int) @ [256, 16, 1]
        dominant_color = np.median(image[~mask][color_bins == np.bincount(color_bins).argmax()], 0)
        region = ~mask & (np.abs(image - dominant_color).max(-1) <= 2.5 * COLOR_TOLERANCE)
        if region.mean() < MIN_BACKGROUND_FRACTION:
            break
        mask |= region
    return mask


def _segment_background(image: Array, points: Array) -> Array:
    """Return the union ``(H, W)`` of SAM's highest-scoring mask for each of the pixels `points` ``(N, 2)``, as x, y."""
    from deftly.models.segmentation import segment_image

    logits, scores = segment_image(image, points)
    union_logits = logits[np.arange(len(points)), scores.argmax(1)].max(0)
    return np.asarray(Image.fromarray(union_logits).resize(image.shape[1::-1], Image.Resampling.BILINEAR)) > 0


class StaticBackgroundMasks(MaskSource):
    """Background subtraction for a fixed camera: only background pixels that match their median color are inpainted.

    Args:
        background_points: None to detect the background by color. Otherwise SAM segments it, prompted with these
            flattened x, y pixel coordinates or, if there are none, with pixels of the uniformly colored regions.
    """

    def __init__(self, dataset: Dataset, camera: str, background_points: Sequence[int] | None) -> None:
        self.dataset = dataset
        self.camera = camera
        episodes = np.unique(np.linspace(0, len(dataset) - 1, BACKGROUND_EPISODE_COUNT).astype(int)).tolist()
        first_images = np.stack([next(dataset.iterate_images(camera, episode)) for episode in episodes])
        self.median_image = np.median(first_images, 0).astype(np.uint8)
        self.background_mask = _find_uniform_regions(self.median_image)
        points = np.reshape(background_points or (), (-1, 2))
        height, width = self.median_image.shape[:2]
        require(
            ((points >= 0) & (points < (width, height))).all(),
            f"--background-points must lie inside {camera}, which has width {width} and height {height}.",
        )
        require(
            self.background_mask.any() or len(points),
            f"{camera} has no uniformly colored background. "
            "Select one with --masks sam --background-points X Y, or pass a directory as --masks.",
        )
        if background_points is not None:
            if not len(points):
                uniform_pixels = np.argwhere(self.background_mask)[:, ::-1]
                points = uniform_pixels[farthest_points(uniform_pixels, 8)[4:]]
            self.background_mask = _segment_background(self.median_image, points)
            # SAM's mask may include an arm that always starts in the same pose. It has moved by mid-episode.
            middle_images = [
                next(islice(dataset.iterate_images(camera, episode), dataset.lengths[episode] // 2, None))
                for episode in episodes
            ]
            self.background_mask &= _match_colors(np.median(middle_images, 0).astype(np.uint8), self.median_image)
        require(
            _match_colors(first_images, self.median_image)[:, self.background_mask].mean() > 0.6,
            f"The pose or lighting of {camera} changes between episodes. Pass --masks, or omit it from --cameras.",
        )

    def iterate_frames(self, episode: int) -> Iterator[tuple[Array, Array]]:
        for image in self.dataset.iterate_images(self.camera, episode):
            yield image, ~(self.background_mask & _match_colors(image, self.median_image))


def build_mask_source(dataset: Dataset, camera: str, source: str, background_points: Sequence[int] = ()) -> MaskSource:
    """Build and validate the masks of `camera`. `source` is a value of `RepaintConfig.masks`."""
    if source in ("still", "sam"):
        return StaticBackgroundMasks(dataset, camera, background_points if source == "sam" else None)
    directory = None if source == "recorded" else Path(source).expanduser()
    require(
        directory is None or directory.is_dir(), f"Masks must be still, sam, recorded or a directory, not {source!r}."
    )
    masks = StoredMasks(dataset, camera, directory)
    masks.validate_masks()
    return masks
