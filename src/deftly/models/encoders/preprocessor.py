"""The preprocessing of a sensor's frames, which has no trainable weights.

Training runs this once per frame and caches the result. Inference runs the same modules, and export traces them.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from deftly.models.encoders.pretrained import InstructionTokenizer, SentenceEmbedder
from deftly.models.external import ExternalModules
from deftly.registry import create_component
from deftly.specs import Array
from deftly.transforms.image import Downsample
from deftly.transforms.point_cloud import CropAndSamplePoints
from deftly.transforms.sensor_spec import SensorSpec


class SensorPreprocessor(nn.Module):
    """Maps one sensor's frames ``(B, *shape)`` to ``(B, *preprocessed_shape)``."""

    def __init__(self, sensor: SensorSpec) -> None:
        super().__init__()
        self.is_vision_language = sensor.is_vision_language
        self.reduce: nn.Module = nn.Identity()
        if sensor.input_kind not in ("raw", "text"):
            self.reduce = CropAndSamplePoints(sensor) if sensor.is_cloud else Downsample(sensor)
        self.model = (
            create_component("encoder", sensor.encoder).build_frozen_module(sensor) if sensor.is_frozen else None
        )

    def forward(
        self, frames: Tensor, token_ids: Tensor | None = None, augment: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """`token_ids` ``(B, L)`` are the instruction, for a vision-language model. `augment` precedes that model."""
        frames = self.reduce(frames)
        if self.model is None:
            return frames
        frames = frames if augment is None else augment(frames)
        if not self.is_vision_language:
            return self.model(frames).half()
        if token_ids is None:
            token_ids = -frames.new_ones(frames.shape[0], 1, dtype=torch.float32)
        return self.model(frames, token_ids).half()


class ObservationPreprocessor(ExternalModules):
    """Maps histories ``{name: (B, n_obs, *shape)}`` to the frames in use, ``(B, frames, *preprocessed_shape)``.

    Frames that already have the preprocessed shape, as those of a `WindowDataset` do, are only sliced.
    """

    def __init__(self, sensors: Sequence[SensorSpec]) -> None:
        super().__init__()
        self.sensors = sensors
        self.preprocessors = nn.ModuleList()

    def load_preprocessors(self) -> None:
        """Build the modules that raw frames need. Training on cached frames skips this, and loads no frozen model."""
        self.preprocessors = nn.ModuleList(map(SensorPreprocessor, self.sensors))

    def forward(self, histories: Mapping[str, Tensor]) -> dict[str, Tensor]:
        result = {sensor.name: histories[sensor.name][:, -sensor.frames :] for sensor in self.sensors}
        text = next((result[sensor.name] for sensor in self.sensors if sensor.input_kind == "text"), None)
        for sensor, preprocessor in zip(self.sensors, self.preprocessors, strict=False):
            frames = result[sensor.name]
            if tuple(frames.shape[2:]) == sensor.shape and sensor.input_kind != "text":
                token_ids = None if text is None else text.expand(-1, sensor.frames, -1).flatten(0, 1)
                result[sensor.name] = preprocessor(frames.flatten(0, 1), token_ids).unflatten(0, (-1, sensor.frames))
        return result


def build_text_encoder(sensors: Sequence[SensorSpec]) -> Callable[[str], Array] | None:
    """Return the function that turns an instruction into the vector that the policy observes, if it has one."""
    for sensor in sensors:
        if sensor.input_kind == "text" and sensor.model is not None:
            if sensor.is_vision_language:
                return InstructionTokenizer(sensor.model, sensor.shape[0])
            return SentenceEmbedder(sensor.model)
    return None
