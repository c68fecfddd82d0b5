"""Resolves the sensor options against the sensors in a dataset. Needs no torch."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from deftly.data.dataset import Dataset
from deftly.data.selectors import Selector
from deftly.errors import InputError, require, require_choice
from deftly.features.config import SensorConfig
from deftly.features.crop_bounds import find_motion_bounds
from deftly.geometry.cameras import depth_to_cloud
from deftly.hub import PretrainedModel
from deftly.models.encoders.config import DEFAULT_ENCODERS, EncoderConfig, FrozenEncoderConfig
from deftly.registry import create_component, format_component, get_component_class, get_component_name, list_components
from deftly.specs import Array, Modality, ModalitySpec
from deftly.transforms.sensor_spec import TASK, SensorSpec, get_downsample_factor
from deftly_runtime.validation import compute_magnitudes

GOAL = "goal"
MAX_INSTRUCTION_TOKENS = 32
MAX_SENSOR_VALUES = 4096 * 4096 * 3
SAMPLED_EPISODE_COUNT = 16
DEFAULT_POINT_COUNT = 512
DEFAULT_IMAGE_SIZE = 128


def get_modality(data: Dataset, selector: Selector, config: SensorConfig) -> Modality | None:
    """Return None for a vector. A depth map or a point cloud is one if it is sliced, or has the encoder `vector`."""
    if selector.key == TASK and TASK not in data[0]:
        return "text"
    kind = data.feature(selector.key).modality
    as_vector = selector.dims is not None or f"{selector.name}=vector" in config.encoders
    require(not (kind == "image" and as_vector), f"{selector.key!r} is a camera, so it can only be observed whole.")
    return None if as_vector else kind


def _parse_sensor_values(option: str, texts: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    pairs = {name: value for name, _, value in (text.partition("=") for text in texts)}
    for name in pairs:
        require(
            name in names, f"--{option} names {name!r}, but the observed sensors are: {', '.join(names) or 'none'}."
        )
    return pairs


def _parse_numbers(text: str, option: str, template: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    require(
        len(numbers) == template.count(",") + 1 and np.isfinite(numbers).all(), f"Write --{option} as KEY={template}."
    )
    return numbers


class EncoderChoice(NamedTuple):
    """One entry of --encoders: ``[KEY=]ENCODER[(OPTIONS)][:MODEL]``."""

    key: str | None
    specifier: str
    model: str | None = None

    @property
    def modalities(self) -> tuple[str, ...]:
        return get_component_class("encoder", get_component_name(self.specifier)).modalities


def _parse_encoder_choices(config: SensorConfig) -> list[EncoderChoice]:
    """Return the entries of --encoders, without those that make a sensor a vector."""
    choices = []
    for text in config.encoders:
        if not (match := re.fullmatch(r"(?:([^=(]+)=)?([^:=(]+(?:\(.*\))?)(?::(.*))?", text)):
            raise InputError(f"Cannot parse the encoder {text!r}. Write ENCODER, KEY=ENCODER or KEY=ENCODER:MODEL.")
        if not (match[1] and match[2] == "vector"):
            choices.append(EncoderChoice(match[1], match[2], match[3]))
    return choices


def uses_vision_language_model(config: SensorConfig) -> bool:
    encoders = (create_component("encoder", choice.specifier) for choice in _parse_encoder_choices(config))
    return any(getattr(encoder, "is_vision_language", False) for encoder in encoders)


def _select_encoder(name: str, modality: Modality, choices: Sequence[EncoderChoice]) -> EncoderChoice:
    named = [choice for choice in choices if choice.key == name]
    general = [choice for choice in choices if choice.key is None and modality in choice.modalities]
    choice = [*named[-1:], *general, EncoderChoice(None, DEFAULT_ENCODERS[modality])][0]
    if modality not in choice.modalities:
        valid = ", ".join(key for key, entry in list_components("encoder").items() if modality in entry.modalities)
        hint = " For a point cloud encoder, give --intrinsics." * (modality == "depth")
        raise InputError(f"{name!r} has the modality {modality}, so choose its encoder from: {valid}.{hint}")
    return choice


def resolve_sensors(data: Dataset, selectors: Sequence[Selector], config: SensorConfig) -> tuple[SensorSpec, ...]:
    """Resolve each of `selectors` against the training episodes `data`. Pretrained models are fetched and pinned."""
    names = [selector.name for selector in selectors]
    require(
        selectors or replace(config, encoders=()) == SensorConfig(),
        "There is no camera or point cloud in --obs to configure.",
    )
    choices = _parse_encoder_choices(config)
    _parse_sensor_values("encoders", [choice.key for choice in choices if choice.key], names)
    intrinsics = _parse_sensor_values("intrinsics", config.intrinsics, names)
    crops = _parse_sensor_values("crop", config.crop, names)
    sensors = []
    used_specifiers = set()
    for selector in selectors:
        modality = get_modality(data, selector, config)
        assert modality is not None
        input_kind = "point_cloud" if selector.name in intrinsics else modality
        require(
            input_kind == modality or modality == "depth",
            f"--intrinsics requires a depth map, and {selector.name!r} is not one.",
        )
        choice = _select_encoder(selector.name, input_kind, choices)
        encoder = create_component("encoder", choice.specifier)
        default_model = getattr(encoder, "default_model", None)
        require(default_model or not choice.model, f"The encoder {choice.specifier!r} takes no pretrained model.")
        require(np.prod(selector.shape) <= MAX_SENSOR_VALUES, f"{selector.name!r} is larger than a 4096×4096 image.")
        model = PretrainedModel.from_name(choice.model or default_model) if default_model else None
        used_specifiers.add(format_component(encoder))
        encoder = encoder.configure_for_model(model) if hasattr(encoder, "configure_for_model") else encoder
        sensor = SensorSpec(
            selector.name,
            selector.key,
            selector.shape,
            ModalitySpec(modality),
            input_kind,
            format_component(encoder),
            frames=1 if modality == "text" else config.sensor_frames or 1,
            model=model,
            augment=1.0 if config.augment is None else config.augment,
            scene_augment=(config.scene_augment or 0.0) if modality == "image" else 0.0,
        )
        if modality in ("depth", "point_cloud"):
            sensor = _record_magnitudes(sensor, data)
        if input_kind == "point_cloud":
            point_count = config.cloud_points or DEFAULT_POINT_COUNT
            sensor = _resolve_point_cloud(
                sensor, data, point_count, intrinsics.get(sensor.name), crops.pop(sensor.name, None)
            )
        elif modality != "text":
            default_size = getattr(encoder, "default_image_size", DEFAULT_IMAGE_SIZE)
            sensor = _resolve_image(sensor, encoder, config.image_size or default_size)
        sensors.append(sensor)
    require(
        not config.scene_augment or any(sensor.scene_augment for sensor in sensors),
        "--scene-augment requires a camera.",
    )
    require(not crops, f"--crop requires a point cloud, and {', '.join(crops)} is not one.")
    for choice in choices:
        specifier = format_component(create_component("encoder", choice.specifier))
        require(specifier in used_specifiers, f"Nothing in --obs takes the encoder {choice.specifier!r}.")
    if config.goal is not None:
        cameras = {sensor.name: sensor for sensor in sensors if sensor.modality.kind == "image"}
        require_choice("goal camera", config.goal, cameras)
        sensors.append(replace(cameras[config.goal], name=GOAL, frames=1, is_goal=True))
    return tuple(_resolve_text(sensor, data, sensors) if sensor.input_kind == "text" else sensor for sensor in sensors)


def connect_instruction(sensors: Sequence[SensorSpec]) -> tuple[SensorSpec, ...]:
    """Give the sentence embedding among `sensors`, if there is one, to each camera whose encoder can take it."""
    has_embedding = any(sensor.input_kind == "text" and not sensor.is_vision_language for sensor in sensors)
    return tuple(
        replace(sensor, takes_instruction=True)
        if has_embedding and getattr(create_component("encoder", sensor.encoder), "takes_instruction", False)
        else sensor
        for sensor in sensors
    )


def sample_frames(data: Dataset, key: str, per_episode: int = 1) -> Iterator[Array]:
    """Yield `per_episode` evenly spaced frames, starting with the first, of a few evenly spaced episodes."""
    for episode in np.unique(np.linspace(0, len(data) - 1, SAMPLED_EPISODE_COUNT).astype(int)).tolist():
        stride = max(int(data.lengths[episode]) // per_episode, 1)
        yield from islice(data.stream(key, episode), 0, stride * (per_episode - 1) + 1, stride)


def compute_sensor_digest(data: Dataset, sensors: Sequence[SensorSpec]) -> str:
    """Return a digest of the sensors' data that is independent of file paths, and decodes only a sample."""
    digest = hashlib.sha256()
    for sensor in sensors:
        frames = map(str.encode, data.tasks) if sensor.modality.kind == "text" else sample_frames(data, sensor.key)
        for frame in frames:
            digest.update(bytes(frame) if isinstance(frame, bytes) else frame.tobytes())
    return digest.hexdigest()[:16]


def _record_magnitudes(sensor: SensorSpec, data: Dataset) -> SensorSpec:
    """Record the typical magnitude of the sensor's values, so that inference rejects another unit."""
    magnitudes = np.array(
        [compute_magnitudes(sensor.modality.kind, frame) for frame in sample_frames(data, sensor.key, 4)]
    )
    require(magnitudes[:, 0].any(), f"{sensor.key!r} holds only zeros and NaNs. Leave it out of --obs.")
    typical = np.where(magnitudes.all(0), np.median(magnitudes, 0), 0)
    return replace(sensor, modality=ModalitySpec(sensor.modality.kind, tuple(typical.tolist())))


def _resolve_point_cloud(
    sensor: SensorSpec, data: Dataset, point_count: int, intrinsics: str | None, crop: str | None
) -> SensorSpec:
    clouds: Iterator[Array] = (frame[:, :3] for frame in sample_frames(data, sensor.key, 4))
    shape = (min(point_count, sensor.shape[0]), sensor.shape[1])
    if intrinsics is not None:
        fx, fy, cx, cy = _parse_numbers(intrinsics, "intrinsics", "FX,FY,CX,CY")
        require(
            min(fx, fy) > 0 and 0 <= cx <= sensor.shape[1] and 0 <= cy <= sensor.shape[0],
            f"The intrinsics of {sensor.name!r} do not fit its {sensor.shape[1]}×{sensor.shape[0]} pixels.",
        )
        sensor = replace(sensor, intrinsics=(fx, fy, cx, cy))
        shape = (min(point_count, int(np.prod(sensor.shape))), 3)
        frames = sample_frames(data, sensor.key, 4)
        clouds = (depth_to_cloud(frame.reshape(frame.shape[:2]), (fx, fy, cx, cy)) for frame in frames)
    if crop == "none":
        return replace(sensor, preprocessed_shape=shape)
    if crop is None:
        return replace(sensor, preprocessed_shape=shape, bounds=find_motion_bounds(clouds))
    bounds = _parse_numbers(crop, "crop", "X0,Y0,Z0,X1,Y1,Z1")
    require(
        any(((cloud >= bounds[:3]) & (cloud <= bounds[3:])).all(1).any() for cloud in clouds),
        f"No point of {sensor.name!r} lies within --crop {crop}. Give it in the data's own frame and unit.",
    )
    return replace(sensor, preprocessed_shape=shape, bounds=bounds)


def _resolve_image(sensor: SensorSpec, encoder: EncoderConfig, size: int) -> SensorSpec:
    if isinstance(encoder, FrozenEncoderConfig):
        return encoder.resolve_sensor(sensor, size)
    factor = get_downsample_factor(sensor.shape, size)
    shape = (sensor.shape[0] // factor, sensor.shape[1] // factor, 3 if sensor.modality.kind == "image" else 1)
    return replace(sensor, size=size, preprocessed_shape=shape)


def _resolve_text(sensor: SensorSpec, data: Dataset, sensors: Sequence[SensorSpec]) -> SensorSpec:
    """Set the instruction's shape: token IDs if a vision-language model encodes it, or else an embedding."""
    missing = [episode for episode in range(len(data)) if not all(map(str.strip, data.read_tasks(episode)))]
    require(
        not missing,
        f"{TASK!r} is the instruction, which {len(missing)} of {len(data)} episodes lack. "
        "Add one with deftly convert --task.",
    )
    for camera in sensors:
        if camera.is_vision_language:
            return replace(
                sensor,
                is_vision_language=True,
                encoder=camera.encoder,
                model=camera.model,
                shape=(MAX_INSTRUCTION_TOKENS,),
                preprocessed_shape=(MAX_INSTRUCTION_TOKENS,),
            )
    assert sensor.model is not None
    config = sensor.model.read_config()
    shape = (config.get("hidden_size") or config.get("dim", 0),)
    require(shape[0], f"{sensor.model.name} is not a BERT-like text encoder.")
    return replace(sensor, shape=shape, preprocessed_shape=shape)
