"""Training windows: a history of observations, and the actions that follow it."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deftly.data.dataset import ACTION
from deftly.data.mapped import gather_rows, is_mapped
from deftly.data.windows import RANDOM_RANGE, FrameIntervals, WeightedIntervals, WindowIndex
from deftly.features.config import HorizonSpec
from deftly.features.demonstrations import Demonstrations
from deftly.features.imitation import select_imitated_frames
from deftly.features.streams import open_streams
from deftly.randomness import sample_integers
from deftly.specs import Array, PolicySpec
from deftly.training.interfaces import Batch, BatchSource, move_source
from deftly.transforms.feature_spec import FeatureSpec

ACTION_IS_PAD = "action_is_pad"
ITERATION_BATCH_SIZE = 4096
ITERATION_VALUE_COUNT = 500_000
MAX_RESIDENT_BYTES = 2**30
RESIDENT_GPU_FRACTION = 0.4


class DemonstrationWindows(torch.utils.data.Dataset):
    """One window for each frame of `demos`. It is both a torch dataset and a `BatchSource`.

    A batch has each vector observation ``(B, n_obs, ...)`` and ``action (B, horizon, A)`` in the data's units, and
    each sensor's preprocessed frames ``(B, frames, ...)``. Past an episode's ends, the nearest frame repeats.
    """

    def __init__(
        self,
        demos: Demonstrations,
        features: FeatureSpec,
        n_obs: int,
        horizon: int,
        encode_text: Callable[[str], Array] | None = None,
    ) -> None:
        self.features = features
        self.actions = demos.actions
        """``(N, A)``, for all frames."""
        self.vectors = {selector.name: demos.features[selector.name] for selector in demos.observations}
        self.window_index = WindowIndex(demos.ends, n_obs, horizon)
        self.frame_indices = FrameIntervals(demos.starts, demos.ends)
        """The frame at which each window's actions start."""
        self.streams: dict[str, Any] = open_streams(demos.source, features.sensors, encode_text, is_training=True)
        self.device: torch.device | None = None
        """Where its arrays are tensors, or None if they are NumPy arrays."""

    def __len__(self) -> int:
        return len(self.frame_indices)

    def __getitem__(self, index: int) -> Batch:
        """Return one window, and ``action_is_pad (horizon,)``, which is True past the end of its episode."""
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        batch = self.get_batch(torch.as_tensor(indices))
        starts = self.frame_indices[np.asarray(indices)][:, None]
        frames = starts + np.arange(batch[ACTION].shape[1])
        batch[ACTION_IS_PAD] = torch.from_numpy(frames > self.window_index.get_last_indices(starts))
        return [{key: values[row] for key, values in batch.items()} for row in range(len(indices))]

    def get_batch(self, indices: Tensor, include_sensors: bool = True) -> Batch:
        """Return the windows at `indices` ``(B,)``."""
        frames = self.frame_indices[indices if self.device else indices.numpy()]
        history_frames, action_frames = self.window_index.get_frame_indices(frames)
        batch = {name: gather_rows(values, history_frames) for name, values in self.vectors.items()}
        batch[ACTION] = gather_rows(self.actions, action_frames)
        for sensor in self.features.sensors if include_sensors else ():
            batch[sensor.name] = self.streams[sensor.name][history_frames[:, -sensor.frames :]]
        return {key: torch.as_tensor(values) for key, values in batch.items()}

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> Batch:
        return self.get_batch(sample_integers(generator, len(self), batch_size))

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield every window in order, without its sensors."""
        chunk_size = self.get_batch(torch.zeros(1, dtype=torch.long), include_sensors=False)[ACTION].numel()
        for indices in torch.arange(len(self)).split(
            min(ITERATION_BATCH_SIZE, ITERATION_VALUE_COUNT // chunk_size + 1)
        ):
            yield self.get_batch(indices, include_sensors=False)


class ImitationWindows(DemonstrationWindows):
    """Only the windows that `select_imitated_frames` keeps. Normalization is fitted to these too."""

    def __init__(
        self,
        demos: Demonstrations,
        features: FeatureSpec,
        horizons: HorizonSpec | PolicySpec,
        trim_idle: bool,
        encode_text: Callable[[str], Array] | None = None,
        data_weights: Sequence[float] = (),
    ) -> None:
        super().__init__(demos, features, horizons.n_obs, horizons.horizon, encode_text)
        imitated = select_imitated_frames(demos, features, horizons.n_executed, trim_idle)
        self.frame_indices = imitated.indices
        self.window_index = WindowIndex(demos.ends, horizons.n_obs, horizons.horizon, imitated.chunk_ends)
        self.weights = None
        if data_weights:
            ends = self.frame_indices.count_frames_before(demos.ends)
            counts = np.diff(ends, prepend=0)
            parts = np.resize(demos.source.part_indices, len(ends))
            self.weights = WeightedIntervals(
                ends, np.array(data_weights)[parts] * counts / np.bincount(parts, counts).clip(1)[parts]
            )
        self.sample_windows = None
        if demos.sample is not demos:
            sample = demos.sample
            self.sample_windows = DemonstrationWindows(
                sample, replace(features, sensors=()), horizons.n_obs, horizons.horizon
            )

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> Batch:
        if self.weights is None:
            return super().sample_batch(batch_size, generator)
        draws: Any = sample_integers(generator, RANDOM_RANGE, batch_size, 2).T.contiguous()
        return self.get_batch(torch.as_tensor(self.weights.select_indices(*(draws if self.device else draws.numpy()))))

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield every window without its sensors; or for a large dataset, those of `Demonstrations.sample`."""
        return super().iterate_batches() if self.sample_windows is None else self.sample_windows.iterate_batches()

    def to_device(self, device: torch.device) -> Self | None:
        """Return a copy that holds all its data on `device`, or None if that is too large."""
        arrays = [self.actions, *self.vectors.values()]
        size = sum(array.nbytes for array in arrays) + sum(stream.resident_bytes for stream in self.streams.values())
        if device.type == "cuda":
            fits = size <= RESIDENT_GPU_FRACTION * torch.cuda.get_device_properties(device).total_memory
        else:
            fits = size <= MAX_RESIDENT_BYTES and not any(map(is_mapped, arrays))
        if not (fits and all(stream.is_cached for stream in self.streams.values())):
            return None

        def convert(array: Array) -> Any:
            return torch.as_tensor(array, device=device)

        result = copy.copy(self)
        result.device = device
        result.actions = convert(self.actions)
        result.vectors = {name: convert(values) for name, values in self.vectors.items()}
        result.streams = {name: stream.to_device(device) for name, stream in self.streams.items()}
        result.window_index = self.window_index.convert_arrays(convert)
        result.frame_indices = self.frame_indices.convert_arrays(convert)
        result.weights = self.weights and self.weights.convert_arrays(convert)
        return result


class MixedBatchSource:
    """A `BatchSource` that takes `first_fraction` of each batch from `first`, and the rest from `second`."""

    def __init__(self, first: BatchSource, second: BatchSource, first_fraction: float) -> None:
        self.sources = (first, second)
        self.first_fraction = first_fraction

    def to_device(self, device: torch.device) -> "MixedBatchSource | None":
        first, second = (move_source(source, device) for source in self.sources)
        return None if first is None or second is None else MixedBatchSource(first, second, self.first_fraction)

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> Batch:
        first_size = math.ceil(self.first_fraction * batch_size)
        sizes = (first_size, batch_size - first_size)
        batches = [source.sample_batch(size, generator) for source, size in zip(self.sources, sizes, strict=True)]
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def concatenate_states(batch: Mapping[str, Tensor], features: FeatureSpec, n_obs: int) -> Tensor:
    """Return the state ``(B, n_obs, D)``: every vector observation, flattened. With none, a column of zeros."""
    vectors = [batch[selector.name][:, -n_obs:].flatten(2) for selector in features.observations]
    if not vectors:
        reference = batch[ACTION] if ACTION in batch else batch[features.sensors[0].name]
        return reference.new_zeros(reference.shape[0], n_obs, 1, dtype=torch.float32)
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors, -1)


def split_states(states: Tensor, features: FeatureSpec) -> Batch:
    """Invert `concatenate_states`."""
    sizes = [len(selector.indices) for selector in features.observations]
    pairs = zip(features.observations, states.split(sizes, -1) if sizes else (), strict=True)
    return {selector.name: values.unflatten(-1, selector.shape) for selector, values in pairs}
