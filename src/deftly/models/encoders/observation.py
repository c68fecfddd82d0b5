"""Normalizes, augments and encodes the preprocessed frames of every sensor."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from deftly.errors import require
from deftly.models.encoders import resnet
from deftly.models.encoders.config import EncoderShape
from deftly.models.encoders.tokens import TokenProjection, build_default_pool
from deftly.randomness import sample_normal
from deftly.registry import create_component
from deftly.transforms import augmentation
from deftly.transforms.scene_augmentation import SceneAugmentation
from deftly.transforms.sensor_spec import SensorSpec

SCENE_SHIFT_FACTOR = 1.7
"""Scene augmentation also shifts images farther, as a camera that was bumped does."""
TEXT_DIM = 32
TEXT_NOISE_STD = 0.12


class SensorEncoder(nn.Module):
    """Encodes one sensor's frames ``(B, F, *preprocessed_shape)``, given the latest state ``(B, 1, D)``.

    With a generator, the frames are augmented first. With `token_dim`, tokens for the backbone are produced too.
    """

    mean: Tensor
    gain: Tensor

    def __init__(
        self,
        sensor: SensorSpec,
        token_dim: int | None,
        input_shape: tuple[int, ...],
        mean_shape: Sequence[int],
        gain_shape: Sequence[int],
    ) -> None:
        super().__init__()
        self.sensor = sensor
        shape = EncoderShape(input_shape, TEXT_DIM * sensor.takes_instruction)
        self.network = create_component("encoder", sensor.encoder).build_module(shape)
        if sensor.input_kind in ("image", "depth"):
            self.network.to(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.zeros(mean_shape))
        self.register_buffer("gain", torch.ones(gain_shape))
        with torch.no_grad():
            self.network.eval()
            vector, tokens = self._run_network(torch.zeros(2, *input_shape), torch.zeros(2, TEXT_DIM))
            require(
                tokens.ndim in (3, 4) and len(tokens) == 2,
                f"The encoder {sensor.encoder!r} must return tokens (B, token_count, D) or (B, rows, columns, D), "
                f"but returned {tuple(tokens.shape)} for a batch of 2.",
            )
            has_pool = vector is not None or hasattr(self.network, "pool_tokens")
            self.pool = None if has_pool else build_default_pool(tokens, is_ordered=not sensor.is_cloud)
            self.output_dim: int = sensor.frames * self._pool_tokens(vector, tokens).shape[1]
        self.network.train()
        self.token_projection = None
        if token_dim and not sensor.is_instruction:  # condition dropout removes an instruction from the vector alone
            point_count = input_shape[0] if sensor.is_cloud else None
            self.token_projection = TokenProjection(tokens, sensor.frames, token_dim, point_count)

    def _run_network(self, inputs: Tensor, instruction: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """Return the vector, if the network pools its own, and the tokens."""
        output = self.network(inputs, instruction) if self.sensor.takes_instruction else self.network(inputs)
        return output if isinstance(output, tuple) else (None, output)

    def _pool_tokens(self, vector: Tensor | None, tokens: Tensor) -> Tensor:
        if vector is not None:
            return vector
        return self.network.pool_tokens(tokens) if self.pool is None else self.pool(tokens)

    def fit_statistics(self, frames: Tensor, state: Tensor) -> None:
        """Fit the normalization to a sample of frames, and load any pretrained weights."""
        raise NotImplementedError

    def normalize_frames(self, frames: Tensor, state: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return the network's inputs, ``(B, F, *input_shape)``."""
        return (frames.float() - self.mean) * self.gain

    def forward(
        self, frames: Tensor, state: Tensor, generator: torch.Generator | None, instruction: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the vector ``(B, output_dim)``, and the tokens ``(B, token_count, token_dim)`` if there are any."""
        if instruction is not None and self.sensor.frames > 1:
            instruction = instruction[:, None].expand(-1, self.sensor.frames, -1).flatten(0, 1)
        vector, tokens = self._run_network(self.normalize_frames(frames, state, generator).flatten(0, 1), instruction)
        vector = self._pool_tokens(vector, tokens).reshape(-1, self.output_dim).float()
        return vector, None if self.token_projection is None else self.token_projection(tokens).float()


def _compute_gain(std: Tensor, magnitude: Tensor | float) -> Tensor:
    """Return ``1 / std``, but at most ``100 / magnitude``, for values that hardly varied."""
    return 1 / std.clamp(min=1e-2 * magnitude + 1e-12)


class ImageEncoder(SensorEncoder):
    def __init__(self, sensor: SensorSpec, token_dim: int | None) -> None:
        super().__init__(sensor, token_dim, (3, *sensor.preprocessed_shape[:2]), [3], [3])
        self.scene_augmentation = SceneAugmentation(sensor.scene_augment) if sensor.scene_augment else None

    def fit_statistics(self, frames: Tensor, state: Tensor) -> None:
        if self.scene_augmentation is not None:
            self.scene_augmentation.fit_statistics(frames[:, -1], self.sensor.key)
        if getattr(self.network, "takes_raw_colors", False):
            return
        colors = frames[:, :, ::3, ::3].reshape(-1, 3).float()
        self.mean.copy_(colors.mean(0))
        self.gain.copy_(_compute_gain(colors.std(0).mean(), 2000.0))
        if self.sensor.model is not None:
            self.network.load_pretrained(self.sensor.model)
            config = getattr(self.network, "pretrained_config", {})
            self.mean.copy_(255 * torch.tensor(config.get("mean", resnet.IMAGENET_MEAN)))
            self.gain.copy_(1 / (255 * torch.tensor(config.get("std", resnet.IMAGENET_STD))))

    def normalize_frames(self, frames: Tensor, state: Tensor, generator: torch.Generator | None) -> Tensor:
        if generator is not None and self.scene_augmentation is not None:
            strength = SCENE_SHIFT_FACTOR * self.sensor.augment
            frames = augmentation.shift_images(frames, generator, strength, self.scene_augmentation.shift_scale)
            pixels = self.scene_augmentation(frames, generator)
            if not getattr(self.network, "takes_raw_colors", False):
                gain, mean = (tensor.repeat(frames.shape[3], 1) for tensor in (self.gain, self.mean))
                pixels = pixels.sub_(mean).mul_(gain)
            return pixels.permute(0, 1, 4, 2, 3)
        gain = self.gain[None]
        offset = -(self.mean * self.gain)[None]
        if generator is not None:
            frames = augmentation.shift_images(frames, generator, self.sensor.augment)
            jitter_gain, jitter_offset = augmentation.sample_color_jitter(len(frames), generator, self.sensor.augment)
            offset = offset + 255 * gain * jitter_offset.to(gain)
            gain = gain * jitter_gain.to(gain)
        # Applied along whole rows, since a last axis of size 3 defeats SIMD.
        dtype = torch.get_autocast_dtype("cpu") if frames.is_cpu and torch.is_autocast_enabled("cpu") else torch.float32
        gain, offset = (tensor.repeat(1, frames.shape[3])[:, None, None].to(dtype) for tensor in (gain, offset))
        pixels = frames.flatten(3).to(dtype, copy=True).mul_(gain).add_(offset)
        if generator is not None and getattr(self.network, "takes_raw_colors", False):
            pixels = pixels.clamp_(0, 255)
        return pixels.unflatten(3, (-1, 3)).permute(0, 1, 4, 2, 3)


class DepthEncoder(SensorEncoder):
    """The network takes three channels: the depth, its difference from the local mean, and the missing pixels."""

    def __init__(self, sensor: SensorSpec, token_dim: int | None) -> None:
        super().__init__(sensor, token_dim, (3, *sensor.preprocessed_shape[:2]), [1], [1])

    def fit_statistics(self, frames: Tensor, state: Tensor) -> None:
        values = frames[frames != 0]
        self.mean.copy_(values.median())
        self.gain.copy_(_compute_gain(2 * (values - self.mean).abs().median(), self.mean.abs()))

    def normalize_frames(self, frames: Tensor, state: Tensor, generator: torch.Generator | None) -> Tensor:
        if generator is not None:
            frames = augmentation.shift_images(frames, generator, self.sensor.augment)
        is_valid = (frames[..., 0] != 0).float()
        depth = ((frames[..., 0] - self.mean) * self.gain).clamp(-4, 4) * is_valid
        local_sum, valid_fraction = (nn.functional.avg_pool2d(channel, 5, 1, 2) for channel in (depth, is_valid))
        high_pass = 3 * torch.tanh(20 * (depth - local_sum / valid_fraction.clamp(min=0.01))) * is_valid
        return torch.stack([depth, high_pass, 1 - is_valid], -1).permute(0, 1, 4, 2, 3)


class FrozenTokenEncoder(SensorEncoder):
    """A token's mean over the dataset mostly encodes its position and the background, so it is subtracted."""

    def __init__(self, sensor: SensorSpec, token_dim: int | None) -> None:
        shape = sensor.preprocessed_shape
        super().__init__(sensor, token_dim, shape, shape, shape[-1:])

    def fit_statistics(self, frames: Tensor, state: Tensor) -> None:
        self.mean.copy_(frames.float().mean((0, 1)))
        std = (frames - self.mean).flatten(0, -2).std(0)
        self.gain.copy_(_compute_gain(std, 10 * std.mean()))


class PointCloudEncoder(SensorEncoder):
    def __init__(self, sensor: SensorSpec, token_dim: int | None) -> None:
        shape = sensor.preprocessed_shape
        super().__init__(sensor, token_dim, shape, shape[1:], shape[1:])

    def _center_points(self, frames: Tensor, state: Tensor) -> Tensor:
        if self.sensor.origin is None:
            return frames
        return frames - nn.functional.pad(state[..., self.sensor.origin], (0, frames.shape[3] - 3))[:, None]

    def fit_statistics(self, frames: Tensor, state: Tensor) -> None:
        points = self._center_points(frames, state).flatten(0, 2)
        self.mean.copy_(points.mean(0))
        self.gain[:3] = _compute_gain(points[:, :3].var(0).mean().sqrt(), 0.0)  # isotropic, to preserve shapes
        if self.sensor.origin is not None:
            self.mean[:3] = 0
        if points.shape[1] > 3:
            self.gain[3:] = _compute_gain(points[:, 3:].std(0), 10 * points[:, 3:].abs().max())

    def normalize_frames(self, frames: Tensor, state: Tensor, generator: torch.Generator | None) -> Tensor:
        clouds = (self._center_points(frames, state) - self.mean) * self.gain
        return clouds if generator is None else augmentation.drop_points(clouds, generator, self.sensor.augment)


class TextEncoder(SensorEncoder):
    """Projects an embedding onto the directions in which the training instructions differ. No other was trained."""

    def __init__(self, sensor: SensorSpec, token_dim: int | None) -> None:
        shape = sensor.preprocessed_shape
        super().__init__(sensor, token_dim, (TEXT_DIM,), shape, [*shape, TEXT_DIM])

    def fit_statistics(self, frames: Tensor, state: Tensor) -> None:
        embeddings = frames[:, 0].unique(dim=0)
        self.mean.copy_(embeddings.mean(0))
        _, singular_values, axes = torch.linalg.svd(embeddings - self.mean, full_matrices=False)
        axes = axes[singular_values > 1e-3][:TEXT_DIM]
        self.gain.zero_()[:, : len(axes)] = axes.T

    def normalize_frames(self, frames: Tensor, state: Tensor, generator: torch.Generator | None) -> Tensor:
        # A new instruction lies partly outside that subspace, so only its direction within it is kept.
        direction = nn.functional.normalize((frames - self.mean) @ self.gain, dim=-1)
        if generator is not None:
            noise = self.sensor.augment * TEXT_NOISE_STD * sample_normal(generator, *direction.shape).to(direction)
            direction = nn.functional.normalize(direction + noise * self.gain.any(0), dim=-1)
        return 4 * direction


_ENCODER_CLASSES = {
    "image": ImageEncoder,
    "depth": DepthEncoder,
    "tokens": FrozenTokenEncoder,
    "point_cloud": PointCloudEncoder,
    "text": TextEncoder,
}


class ObservationEncoder(nn.Module):
    """The encoders of all sensors. Those of instructions come last, and supply the last `instruction_dim` values."""

    def __init__(self, sensors: Sequence[SensorSpec], token_dim: int | None = None) -> None:
        super().__init__()
        # A vision-language model has already encoded its instruction, in preprocessing.
        sensors = [sensor for sensor in sensors if not (sensor.input_kind == "text" and sensor.is_vision_language)]
        sensors = sorted(sensors, key=lambda sensor: sensor.is_instruction)
        encoders = [_ENCODER_CLASSES[sensor.input_kind](sensor, token_dim) for sensor in sensors]
        self.encoders = nn.ModuleList(encoders)
        self.output_dim = sum(encoder.output_dim for encoder in encoders)
        self.instruction_dim = sum(encoder.output_dim for encoder in encoders if encoder.sensor.is_instruction)
        self.token_count = sum(encoder.token_projection.token_count for encoder in encoders if encoder.token_projection)

    def list_encoders(self) -> list[SensorEncoder]:
        return [encoder for encoder in self.encoders if isinstance(encoder, SensorEncoder)]

    @torch.no_grad()
    def fit_statistics(self, frames: Mapping[str, Tensor], state: Tensor) -> None:
        for encoder in self.list_encoders():
            encoder.fit_statistics(frames[encoder.sensor.name], state)

    def forward(self, frames: Mapping[str, Tensor], state: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return every sensor's vector, then every token, flattened: ``(B, output_dim + token_count · token_dim)``."""
        encoders = self.list_encoders()
        text_outputs: dict[SensorEncoder, tuple[Tensor, Tensor | None]] = {}
        if any(encoder.sensor.takes_instruction for encoder in encoders):
            text_encoder = next(encoder for encoder in encoders if isinstance(encoder, TextEncoder))
            text_outputs[text_encoder] = text_encoder(frames[text_encoder.sensor.name], state, generator)
        instruction = next((vector for vector, _ in text_outputs.values()), None)
        outputs = [
            text_outputs.get(encoder) or encoder(frames[encoder.sensor.name], state, generator, instruction)
            for encoder in encoders
        ]
        flat_tokens = [tokens.flatten(1) for _, tokens in outputs if tokens is not None]
        return torch.cat([*(vector for vector, _ in outputs), *flat_tokens], 1)
