"""The built-in backbones as components, and the options that select one. Needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from deftly.errors import require, require_range
from deftly.models.backbones.base import BackboneShape
from deftly.registry import create_component, format_component, register_component

if TYPE_CHECKING:
    from torch import nn

HEAD_COUNT = 4
GROUP_COUNT = 8
MAX_UNET_CHANNELS = 4096


@register_component("backbone", "mlp")
@dataclass(frozen=True)
class MLPConfig:
    def build_module(self, shape: BackboneShape) -> "nn.Module":
        from deftly.models.backbones.mlp import ResidualMLP

        return ResidualMLP(shape.length, shape.input_dim, shape.output_dim, shape.width, shape.depth)


@register_component("backbone", "unet")
@dataclass(frozen=True)
class UNetConfig:
    default_width = 32
    default_depth = 3

    def validate_size(self, width: int, depth: int) -> None:
        require(
            width * 2 ** (depth - 1) <= MAX_UNET_CHANNELS,
            f"The U-Net's deepest level would exceed {MAX_UNET_CHANNELS} channels. Lower width or depth.",
        )

    def build_module(self, shape: BackboneShape) -> "nn.Module":
        from deftly.models.backbones.unet import TemporalUNet

        return TemporalUNet(shape.length, shape.input_dim, shape.output_dim, shape.width, shape.depth)


@register_component("backbone", "transformer")
@dataclass(frozen=True)
class TransformerConfig:
    default_width = 64
    default_depth = 3
    attends_to_tokens = True

    def build_module(self, shape: BackboneShape) -> "nn.Module":
        from deftly.models.backbones.transformer import CrossAttentionTransformer

        return CrossAttentionTransformer(shape)


@register_component("backbone", "dit")
@dataclass(frozen=True)
class DiTConfig(TransformerConfig):
    def build_module(self, shape: BackboneShape) -> "nn.Module":
        from deftly.models.backbones.transformer import DiT

        return DiT(shape)


@dataclass(frozen=True)
class NetworkSpec:
    """A `NetworkConfig` with its defaults filled in."""

    backbone: str
    width: int
    depth: int


@dataclass(frozen=True)
class NetworkConfig:
    """The denoising network."""

    backbone: str = "mlp"
    """mlp, unet, transformer, dit, or a registered one, as NAME or NAME(OPTION=VALUE)."""
    width: int | None = None
    """Channels, a multiple of 8. The U-Net doubles them at each level. Default: depends on the backbone."""
    depth: int | None = None
    """Residual blocks, or levels of the U-Net. Default: depends on the backbone."""
    preset: Literal["large"] | None = None
    """large, for a GPU, raises the defaults of the width, the batch size and the sensors' resolution."""

    def __post_init__(self) -> None:
        self.resolve_network()

    def resolve_network(self) -> NetworkSpec:
        backbone = create_component("backbone", self.backbone)
        width = getattr(backbone, "default_width", 128) if self.width is None else self.width
        depth = getattr(backbone, "default_depth", 4) if self.depth is None else self.depth
        require_range("width", width, 8, 4096)
        require_range("depth", depth, 1, 48)
        require(width % GROUP_COUNT == 0, f"width must be a multiple of {GROUP_COUNT}, not {width}.")
        if hasattr(backbone, "validate_size"):
            backbone.validate_size(width, depth)
        return NetworkSpec(format_component(backbone), width, depth)
