"""A dataset's sensors, preprocessed once and served from the cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import numpy as np
import torch

from deftly.data.dataset import Dataset
from deftly.data.episode_frames import EpisodeFrames, open_camera, open_frames
from deftly.data.selectors import Selector
from deftly.data.symmetry import FLIPS
from deftly.data.windows import get_last_frame_indices
from deftly.devices import resolve_device
from deftly.errors import require_choice
from deftly.features.config import SensorConfig
from deftly.features.sensors import resolve_sensors, sample_frames
from deftly.models.encoders.preprocessor import SensorPreprocessor, build_text_encoder
from deftly.specs import Array
from deftly.transforms.scene_augmentation import SceneAugmentation
from deftly.transforms.sensor_spec import SensorSpec

PREPROCESSING_VERSION = 1
"""Part of the cache key, so that the entries of another version are not read."""
FROZEN_BATCH_SIZE = 8


@dataclass(frozen=True)
class SensorStream:
    """A sensor's preprocessed frames. Indices past the dataset's end address its symmetric copies, in order."""

    values: Array | EpisodeFrames
    rows: Array
    """For each frame of the dataset, its row of `values`."""
    flips: tuple[str, ...] = ()

    @property
    def resident_bytes(self) -> int:
        return self.values.nbytes * (1 + len(self.flips) * any(self.flips))

    @property
    def is_cached(self) -> bool:
        """Whether reading every frame needs no decoding."""
        return not isinstance(self.values, EpisodeFrames) or all(path.exists() for path in self.values.paths)

    def to_device(self, device: torch.device) -> "ResidentStream":
        flips = ("", *self.flips) if any(self.flips) else ("",)
        values = self.values
        frames = None
        start = 0
        for flip in flips:
            for block in values.iterate_episodes() if isinstance(values, EpisodeFrames) else [values]:
                tensor = torch.from_numpy(FLIPS[flip](block).copy() if flip else block)
                if frames is None:
                    frames = tensor.new_empty(len(flips) * len(values), *tensor.shape[1:], device=device)
                frames[start : start + len(block)] = tensor
                start += len(block)
        assert frames is not None
        rows = np.concatenate([self.rows + index % len(flips) * len(values) for index in range(1 + len(self.flips))])
        return ResidentStream(frames, torch.as_tensor(rows, device=device))

    def __getitem__(self, indices: Array) -> Array:
        copy_indices, frame_indices = np.divmod(indices, len(self.rows))
        frames = self.values[self.rows[frame_indices]]
        for copy_index, flip in enumerate(self.flips, start=1):
            if flip:  # moving each pixel as one item is several times faster than moving each channel
                pixels = frames.view(np.dtype((np.void, frames.shape[-1] * frames.itemsize)))
                pixels[copy_indices == copy_index] = FLIPS[flip](pixels[copy_indices == copy_index])
        return frames


@dataclass(frozen=True)
class ResidentStream:
    """A `SensorStream` with all its frames, also the flipped ones, on one device."""

    frames: torch.Tensor
    rows: torch.Tensor

    def __getitem__(self, indices: torch.Tensor) -> torch.Tensor:
        return self.frames.index_select(0, self.rows[indices].flatten()).unflatten(0, indices.shape)


def open_streams(
    data: Dataset,
    sensors: Sequence[SensorSpec],
    encode_text: Callable[[str], Array] | None = None,
    is_training: bool = False,
) -> dict[str, SensorStream]:
    """Return each sensor's stream by name, and fill the cache. `encode_text` overrides the sensors' text encoder.

    A frozen model runs only once per frame, so for training each of its frames gets one fixed scene augmentation.
    """
    texts = data.list_tasks()
    text_stream = None
    has_text = any(sensor.input_kind == "text" for sensor in sensors)
    if has_text and (encode := encode_text or build_text_encoder(sensors)) is not None:
        text_indices = {text: index for index, text in enumerate(texts)}
        text_rows = [text_indices[text] for episode in range(len(data)) for text in data.read_tasks(episode)]
        text_stream = SensorStream(np.stack([encode(text) for text in texts]), np.array(text_rows))
    streams = {}
    for sensor in sensors:
        if sensor.modality.kind == "text":
            assert text_stream is not None
            streams[sensor.name] = text_stream
        else:
            strength = sensor.scene_augment if is_training and sensor.is_frozen else 0.0
            values = _load_preprocessed_frames(
                data, sensor, text_stream if sensor.is_vision_language else None, strength
            )
            if is_training and isinstance(values, EpisodeFrames):
                values.fill_in_background()
            rows = get_last_frame_indices(data.ends) if sensor.is_goal else np.arange(data.frames)
            streams[sensor.name] = SensorStream(values, rows, sensor.flips)
    return streams


def cache_cameras(data: Dataset, keys: Sequence[str], size: tuple[int, int] | None = None) -> None:
    """Fill the entries that `train` reads by default, up to the cache's limit; or with `size`, `cached_frames`."""
    for key in keys:
        require_choice("camera", data.aliases.get(key, key), data.cameras)
    if size:
        for key in keys:
            open_camera(data, key, size)
        return
    selectors = [Selector(key, key, data.feature(key).frame_shape) for key in keys]
    for stream in open_streams(data, resolve_sensors(data, selectors, SensorConfig())).values():
        if isinstance(stream.values, EpisodeFrames):
            stream.values.fill_cache()


def _load_preprocessed_frames(
    data: Dataset, sensor: SensorSpec, text_stream: SensorStream | None, scene_augment: float
) -> Array | EpisodeFrames:
    device = resolve_device() if sensor.is_frozen else "cpu"
    preprocessor = SensorPreprocessor(sensor).to(device)
    is_image = sensor.modality.kind == "image"

    @cache
    def fit_augmentation() -> SceneAugmentation:
        augmentation = SceneAugmentation(scene_augment)
        frames = torch.from_numpy(np.array(list(sample_frames(data, sensor.key, 4))))
        augmentation.fit_statistics(frames[torch.randperm(len(frames), generator=torch.Generator().manual_seed(0))])
        return augmentation.to(device)

    def augment_images(images: torch.Tensor, seed: int) -> torch.Tensor:
        return fit_augmentation()(images[:, None], torch.Generator(device).manual_seed(seed))[:, 0].byte()

    def preprocess_episode(episode: int, step: int) -> Iterator[Array]:
        frames = data.stream(sensor.key, episode, step)
        start = int(data.starts[episode]) + step
        while batch := list(islice(frames, FROZEN_BATCH_SIZE if sensor.is_frozen else 1)):
            raw_frames = torch.from_numpy(np.array(batch, np.uint8 if is_image else np.float32)).to(device)
            token_ids = None
            if text_stream is not None:
                token_ids = torch.from_numpy(text_stream[start + np.arange(len(batch))]).to(device)
            augment = partial(augment_images, seed=start) if scene_augment else None
            start += len(batch)
            yield from preprocessor(raw_frames, token_ids, augment).cpu().numpy()

    tasks = (data.tasks, data.task_changes) if data.task_changes else data.tasks
    model_key = (
        (
            sensor.encoder,
            sensor.model,
            sensor.size,
            text_stream and tasks,
            scene_augment and (scene_augment, data.origins),
        )
        if sensor.is_frozen
        else None
    )
    dtype = np.float16 if sensor.is_frozen else np.uint8 if is_image else np.float32
    key = (PREPROCESSING_VERSION, model_key, sensor.intrinsics, sensor.bounds, *["raw"] * (sensor.input_kind == "raw"))
    is_unchanged = is_image and not sensor.is_frozen and sensor.preprocessed_shape == sensor.shape
    shape = sensor.preprocessed_shape
    return open_frames(
        data, sensor.key, shape, np.dtype(dtype), preprocess_episode, None if is_unchanged else key, sensor.is_frozen
    )
