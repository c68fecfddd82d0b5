"""Changes one camera's frames in a policy's input, to measure what the policy takes from them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from deftly.data.dataset import Dataset
from deftly.data.episode_frames import open_camera
from deftly.data.feature import resize_image
from deftly.specs import Array
from deftly.transforms.sensor_spec import SensorSpec, get_downsample_factor

LIGHTING_GAINS = ((0.6, 0.55, 0.45), (1.15, 1.25, 1.4))
"""RGB factors: dim and warm, and bright and cool."""
SHIFT_FRACTION = 0.04
"""Of the image's width. About 3° for a typical webcam."""
OCCLUSION_GRID = (6, 8)
History = dict[str, Array]


def change_lighting(images: Array) -> Array:
    """Apply `LIGHTING_GAINS` in turn to uint8 `images` ``(B, n_obs, H, W, 3)``."""
    gains = np.resize(np.array(LIGHTING_GAINS, np.float32), (len(images), 1, 1, 1, 3))
    return np.minimum(images * gains, 255).astype(np.uint8)


def shift_view(images: Array) -> Array:
    """Translate `images` ``(B, n_obs, H, W, 3)`` along each diagonal in turn, with edge padding."""
    height, width = images.shape[2:4]
    shift = max(round(SHIFT_FRACTION * width), 1)
    padded = np.pad(images, ((0, 0), (0, 0), (shift, shift), (shift, shift), (0, 0)), "edge")
    corners = [(2 * shift * (index % 2), 2 * shift * (index // 2 % 2)) for index in range(len(images))]
    return np.stack([row[:, y : y + height, x : x + width] for row, (y, x) in zip(padded, corners, strict=True)])


def match_progress(actions: Array, ends: Array) -> Array:
    """Return for each frame the one of the next episode that has covered the same fraction of its actions' path.

    That frame shows the same stage of the task in another scene. A single episode is matched with itself, half a
    path later.
    """
    distances = np.linalg.norm(np.diff(actions, axis=0, prepend=actions[:1]) / (actions.std(0) + 1e-9), axis=1) + 1e-6
    starts = np.r_[0, ends[:-1]]
    distances[starts] = 1e-6
    progress = [np.cumsum(part) / part.sum() for part in np.split(distances, ends[:-1])]
    matches = []
    for index, fractions in enumerate(progress):
        other = (index + 1) % len(ends)
        steps = np.searchsorted(progress[other], (fractions + 0.5) % 1 if other == index else fractions)
        matches.append(np.minimum(starts[other] + steps, ends[other] - 1))
    return np.concatenate(matches)


class CameraProbe:
    """One camera's images, and the function that turns them into the input of a policy from `load_for_data`."""

    def __init__(
        self, sensor: SensorSpec, data: Dataset, observations: Mapping[str, Any], text_name: str | None
    ) -> None:
        self.name = sensor.name
        self.text_name = text_name if sensor.is_vision_language else None
        self.images = observations[sensor.name]
        self.frozen_model = None
        if sensor.is_frozen:  # the cache holds only its tokens
            from deftly.models.encoders.preprocessor import SensorPreprocessor

            factor = get_downsample_factor(sensor.shape, sensor.size)
            self.images = open_camera(data, sensor.key, (sensor.shape[0] // factor, sensor.shape[1] // factor))
            self.frozen_model = SensorPreprocessor(sensor).model

    def edit_history(self, history: History, frame_indices: Array, edit_images: Callable[[Array], Array]) -> History:
        """Return `history` with `edit_images` applied to this camera's frames at `frame_indices` ``(B, n_obs)``."""
        images = edit_images(self.images[frame_indices])
        if self.frozen_model is None:
            return history | {self.name: images}
        import torch

        inputs = [images, *([history[self.text_name]] if self.text_name else [])]
        with torch.no_grad():
            tokens = self.frozen_model(*(torch.from_numpy(values).flatten(0, 1) for values in inputs))
        return history | {self.name: tokens.half().unflatten(0, frame_indices.shape).numpy()}

    def render_saliency(self, history: History, frame_indices: Array, predict: Callable[[History], Array]) -> Array:
        """Return the image ``(H, W, 3)`` of one window, darkened except where an occlusion changes the actions.

        Args:
            frame_indices: ``(1, n_obs)``.
            predict: Maps a batch of histories to normalized chunks, with the same noise for each.
        """
        cell_count = OCCLUSION_GRID[0] * OCCLUSION_GRID[1]
        reference = predict(history)
        batch = {key: values.repeat(cell_count, 0) for key, values in history.items()}
        chunks = predict(self.edit_history(batch, frame_indices.repeat(cell_count, 0), _occlude_cells))
        changes = np.abs(chunks - reference).mean((1, 2)).reshape(OCCLUSION_GRID)
        image = self.images[frame_indices][0, -1]
        # The floor keeps a camera that has almost no effect dark.
        levels = (255 * changes / max(changes.max(), 0.01)).astype(np.uint8)[..., None].repeat(3, -1)
        return image / 255 * (0.25 + 0.75 * resize_image(levels, image.shape[:2]) / 255)


def _occlude_cells(images: Array) -> Array:
    """In each of `images` ``(cell_count, n_obs, H, W, 3)``, fill another cell of the grid with the median color."""
    split_range = partial(np.linspace, 0, dtype=int)
    rows, columns = (
        split_range(size, count + 1) for size, count in zip(images.shape[2:4], OCCLUSION_GRID, strict=True)
    )
    color = np.median(images[0], (0, 1, 2))
    for frames, (row, column) in zip(images, np.ndindex(OCCLUSION_GRID), strict=True):
        frames[:, rows[row] : rows[row + 1], columns[column] : columns[column + 1]] = color
    return images
