"""The interface of encoders, and the built-in ones as components. Needs no torch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from deftly.errors import require
from deftly.hub import SENTENCE_MODEL, SIGLIP_MODEL, PretrainedModel
from deftly.registry import register_component
from deftly.specs import Modality
from deftly.transforms.sensor_spec import SensorSpec

if TYPE_CHECKING:
    from torch import nn

DEFAULT_ENCODERS = {"image": "keypoints", "depth": "cnn", "point_cloud": "pointnet", "text": "sentence"}
Modalities = tuple[Modality, ...]


class EncoderShape(NamedTuple):
    """The dimensions that an encoder is built for."""

    input_shape: tuple[int, ...]
    """Of one normalized frame: ``(3, H, W)`` for an image or a depth map, and ``(N, C)`` for a point cloud.
    Training passes fewer points than `N`."""
    instruction_dim: int = 0
    """If positive, the module is also passed the instruction's features ``(B, instruction_dim)``."""


class EncoderConfig(Protocol):
    """A component of the kind ``encoder``.

    With a class attribute `default_model`, the name of a model on the hub, an image encoder's module must have
    ``load_pretrained(source)``, and gets images with ImageNet's normalization. With ``takes_instruction = True``, it
    may be given one. `default_image_size` replaces the default of ``--image-size``.
    """

    modalities: ClassVar[Modalities]
    """What it encodes: any of ``image``, ``depth`` and ``point_cloud``."""

    def build_module(self, shape: EncoderShape) -> "nn.Module":
        """Return a module that maps frames ``(B, *input_shape)`` to tokens ``(B, token_count, D)``.

        The tokens may also form a grid, ``(B, rows, columns, D)``. An optional method ``pool_tokens(tokens)``
        summarizes them as a vector ``(B, size)``; without it, a few tokens are concatenated and many are
        attention-pooled. A module that needs more than its tokens for that returns a tuple: the vector, and the tokens.
        """


@register_component("encoder", "keypoints")
@dataclass(frozen=True)
class KeypointConfig:
    modalities: ClassVar[Modalities] = ("image",)
    default_image_size = 96
    takes_instruction = True

    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from deftly.models.encoders.keypoints import KeypointCNN

        return KeypointCNN(shape.instruction_dim)


@register_component("encoder", "cnn")
@dataclass(frozen=True)
class CNNConfig:
    modalities: ClassVar[Modalities] = ("image", "depth")

    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from deftly.models.encoders.image import SmallCNN

        return SmallCNN(shape.input_shape[0])


@register_component("encoder", "resnet18")
@dataclass(frozen=True)
class ResNetConfig:
    modalities: ClassVar[Modalities] = ("image", "depth")
    default_model: ClassVar[str | None] = None

    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from deftly.models.encoders.resnet import ResNet18

        return ResNet18(shape.input_shape[0], pretrained=self.default_model is not None)


@register_component("encoder", "resnet18-pretrained")
@dataclass(frozen=True)
class PretrainedResNetConfig(ResNetConfig):
    modalities = ("image",)
    default_model = "timm/resnet18.a1_in1k"


@register_component("encoder", "timm")
@dataclass(frozen=True)
class TimmConfig:
    modalities: ClassVar[Modalities] = ("image",)
    default_model = PretrainedResNetConfig.default_model
    architecture: str = ""
    """timm's name of the network. Default: the one in the model's config.json."""

    def configure_for_model(self, model: PretrainedModel) -> "TimmConfig":
        architecture = self.architecture or model.read_config().get("architecture")
        require(
            isinstance(architecture, str), f"{model.name} is not a timm model: its config.json has no architecture."
        )
        return replace(self, architecture=str(architecture))

    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from deftly.models.encoders.timm_encoder import TimmEncoder

        return TimmEncoder(self.architecture)


@dataclass(frozen=True)
class FrozenEncoderConfig:
    """A pretrained model whose patch tokens are computed once and cached. Only a small head on them is trained."""

    modalities: ClassVar[Modalities] = ("image",)
    model_types: ClassVar[tuple[str, ...]]
    """The accepted values of `model_type` in the model's config.json."""

    def read_model_config(self, sensor: SensorSpec) -> dict[str, Any]:
        assert sensor.model is not None
        config = sensor.model.read_config()
        model_type = config.get("model_type")
        require(model_type in self.model_types, f"{sensor.model.name} is a {model_type} model, not {sensor.encoder}.")
        return config

    def resolve_sensor(self, sensor: SensorSpec, size: int) -> SensorSpec:
        """Return `sensor` with the shape of its tokens, for images whose longest side is about `size`."""
        config = self.read_model_config(sensor)
        vision_config = config.get("vision_config", config)
        patch_size = vision_config.get("patch_size", 16)
        grid = (max(round(side * size / max(sensor.shape[:2]) / patch_size), 1) for side in sensor.shape[:2])
        shape = (*grid, vision_config.get("hidden_size", 768))
        return replace(sensor, input_kind="tokens", size=size, preprocessed_shape=shape)

    def build_frozen_module(self, sensor: SensorSpec) -> "nn.Module":
        """Return a module that maps uint8 images ``(B, H, W, 3)`` to tokens ``(B, *preprocessed_shape)``."""
        from deftly.models.encoders.pretrained import PatchTokens

        assert sensor.model is not None
        return PatchTokens(sensor.model, self.model_types[0], sensor.preprocessed_shape[:2])

    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from deftly.models.encoders.image import TokenPool

        return TokenPool(*shape.input_shape)


@register_component("encoder", "dinov2")
@dataclass(frozen=True)
class DINOv2Config(FrozenEncoderConfig):
    default_model = "facebook/dinov2-small"
    model_types = ("dinov2", "dinov2_with_registers")


@register_component("encoder", "siglip")
@dataclass(frozen=True)
class SigLIPConfig(FrozenEncoderConfig):
    default_model = SIGLIP_MODEL
    model_types = ("siglip",)


@register_component("encoder", "smolvlm")
@dataclass(frozen=True)
class SmolVLMConfig(FrozenEncoderConfig):
    default_model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model_types = ("idefics3", "smolvlm")
    is_vision_language = True

    def resolve_sensor(self, sensor: SensorSpec, size: int) -> SensorSpec:
        config = self.read_model_config(sensor)
        pixels_per_token = config["vision_config"].get("patch_size", 16) * config.get("scale_factor", 1)
        side = max(round(size / pixels_per_token), 1)
        shape = (1, side**2 + 1, config["text_config"]["hidden_size"])
        size = side * pixels_per_token
        return replace(sensor, input_kind="tokens", is_vision_language=True, size=size, preprocessed_shape=shape)

    def build_frozen_module(self, sensor: SensorSpec) -> "nn.Module":
        from deftly.models.encoders.pretrained import VisionLanguageTokens

        assert sensor.model is not None
        return VisionLanguageTokens(sensor.model, sensor.size)


@register_component("encoder", "pointnet")
@dataclass(frozen=True)
class PointNetConfig:
    modalities: ClassVar[Modalities] = ("point_cloud",)

    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from deftly.models.encoders.point_cloud import PointNet

        return PointNet(shape.input_shape[1])


@register_component("encoder", "local-pointnet")
@dataclass(frozen=True)
class LocalPointNetConfig(PointNetConfig):
    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from deftly.models.encoders.point_cloud import LocalPointNet

        return LocalPointNet(shape.input_shape[1])


@register_component("encoder", "scene-tokens")
@dataclass(frozen=True)
class SceneTokensConfig(PointNetConfig):
    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from deftly.models.encoders.point_cloud import SceneTokens

        return SceneTokens(shape.input_shape[1])


@register_component("encoder", "sentence")
@dataclass(frozen=True)
class SentenceConfig:
    modalities: ClassVar[Modalities] = ("text",)
    default_model = SENTENCE_MODEL

    def build_module(self, shape: EncoderShape) -> "nn.Module":
        from torch import nn

        return nn.Unflatten(1, (1, -1))
