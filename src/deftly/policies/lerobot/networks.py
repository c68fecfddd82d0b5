"""Diffusion Policy's networks in LeRobot's checkpoints, built from the weights in a layout for fast inference."""

import math
from itertools import accumulate, count, pairwise, takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from deftly.models.backbones.unet import Convolution
from deftly.models.encoders import resnet
from deftly.policies.lerobot.checkpoint import LeRobotConfig


class StateDictView:
    """A view of a state dict under a key prefix. Reading a tensor removes it, so that its memory can be freed."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str = "") -> None:
        self.tensors = tensors
        self.prefix = prefix

    def __truediv__(self, name: object) -> "StateDictView":
        return StateDictView(self.tensors, f"{self.prefix}{name}.")

    def __bool__(self) -> bool:
        return any(name.startswith(self.prefix) for name in self.tensors)

    def pop_tensor(self, name: str) -> Tensor:
        return self.tensors.pop(self.prefix + name).float()

    def pop_layer(self) -> tuple[Tensor, Tensor]:
        return self.pop_tensor("weight"), self.pop_tensor("bias")

    def list_children(self) -> list["StateDictView"]:
        """Return the views of the submodules 0, 1, ... of a module list."""
        return list(takewhile(bool, (self / index for index in count())))


def _build_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight.flatten(1).contiguous())
    layer.bias = nn.Parameter(bias)
    return layer


def _build_convolution(weight: Tensor, bias: Tensor, length: int, stride: int = 1) -> Convolution:
    """Build a convolution over `length` steps from `weight` ``(out_channels, in_channels, kernel_size)``."""
    layer = Convolution(length, 1, 1, weight.shape[2], stride)
    layer.weight = nn.Parameter(weight.mT.flatten(1).contiguous())
    layer.bias = nn.Parameter(bias)
    layer.out_features, layer.in_features = layer.weight.shape
    return layer


def _build_upsampling(weight: Tensor, bias: Tensor, length: int) -> Convolution:
    """Express a transposed convolution (kernel size 4, stride 2) as a convolution with even and odd output channels."""
    taps = functional.pad(weight.transpose(0, 1), (0, 1))  # tap 4 is zero
    return _build_convolution(torch.cat([taps[..., [3, 1, 4]], taps[..., [4, 2, 0]]]), bias.repeat(2), length)


class _ConvBlock(nn.Module):
    """Convolution, group normalization and Mish, on ``(B, T, C)``."""

    def __init__(self, weights: StateDictView, length: int, groups: int) -> None:
        super().__init__()
        self.convolution = _build_convolution(*(weights / "block.0").pop_layer(), length)
        self.weight, self.bias = (nn.Parameter(-tensor) for tensor in (weights / "block.1").pop_layer())
        self.shape = (length, groups, len(self.bias) // groups)
        self.ones = nn.Parameter(torch.ones(length, self.shape[2]))  # else the graph creates them on every call

    def forward(self, x: Tensor) -> Tensor:
        length, groups, group_size = self.shape
        x = self.convolution(x).view(-1, length, groups, group_size).transpose(1, 2)
        x = functional.layer_norm(x, (length, group_size), self.ones)
        x = x.transpose(1, 2).reshape(-1, length, groups * group_size)
        # Mish, through a sigmoid of the negated input: onnxruntime's softplus is several times slower.
        negated = x * self.weight + self.bias
        sigmoid = negated.sigmoid()
        square = sigmoid * sigmoid
        return negated * (square - 1) / (square + 1)


class _ResidualBlock(nn.Module):
    def __init__(self, weights: StateDictView, length: int, config: LeRobotConfig) -> None:
        super().__init__()
        self.first, self.second = (_ConvBlock(weights / name, length, config.n_groups) for name in ("conv1", "conv2"))
        skip = weights / "residual_conv"
        self.skip = _build_convolution(*skip.pop_layer(), length) if skip else nn.Identity()
        self.film = (weights / "cond_encoder.1").pop_layer()
        self.uses_scale = config.use_film_scale_modulation

    def forward(self, x: Tensor, film: list[Tensor]) -> Tensor:
        hidden = self.first(x) * film.pop(0) if self.uses_scale else self.first(x)
        return self.second(hidden + film.pop(0)) + self.skip(x)


class UNet(nn.Module):
    """The temporal U-Net. Each block's FiLM scale and shift is the sum of a time term and an observation term.

    The time term is a constant for each sampling step, and the observation term is computed once per chunk.
    """

    def __init__(self, weights: StateDictView, config: LeRobotConfig) -> None:
        super().__init__()
        length = config.horizon
        down = []
        up = []
        for stage in (weights / "down_modules").list_children():
            downsample = _build_convolution(*(stage / 2).pop_layer(), length, 2) if stage / 2 else nn.Identity()
            blocks = [_ResidualBlock(stage / index, length, config) for index in (0, 1)]
            down.append(nn.ModuleList([*blocks, downsample]))
            length = getattr(downsample, "length", length)
        self.middle = nn.ModuleList(
            _ResidualBlock(stage, length, config) for stage in (weights / "mid_modules").list_children()
        )
        for stage in (weights / "up_modules").list_children():
            upsample = _build_upsampling(*(stage / 2).pop_layer(), length)
            blocks = [_ResidualBlock(stage / index, length, config) for index in (0, 1)]
            up.append(nn.ModuleList([*blocks, upsample]))
            length *= 2
        self.down: Any = nn.ModuleList(down)
        self.up: Any = nn.ModuleList(up)
        head = weights / "final_conv"
        self.head = nn.Sequential(_ConvBlock(head / 0, length, 8), _build_convolution(*(head / 1).pop_layer(), length))
        self.blocks = [
            block for stage in (*down, self.middle, *up) for block in stage if isinstance(block, _ResidualBlock)
        ]
        terms_per_block = 1 + config.use_film_scale_modulation
        self.film_sizes = [
            len(block.film[1]) // terms_per_block for block in self.blocks for _ in range(terms_per_block)
        ]

    def forward(self, x: Tensor, film: Tensor) -> Tensor:
        film = film[:, None]
        skips = []
        film_terms = [film[..., start:end] for start, end in pairwise(accumulate(self.film_sizes, initial=0))]
        for first, second, downsample in self.down:
            skips.append(second(first(x, film_terms), film_terms))
            x = downsample(skips[-1])
        for block in self.middle:
            x = block(x, film_terms)
        for first, second, upsample in self.up:
            x = upsample(second(first(torch.cat([x, skips.pop()], -1), film_terms), film_terms))
            x = x.view(-1, 2 * x.shape[1], x.shape[2] // 2)
        return self.head(x)


def build_film_conditioning(
    unet: UNet, weights: StateDictView, config: LeRobotConfig, steps: Tensor
) -> tuple[Tensor, nn.Module]:
    """Return the FiLM time term for each of the discrete `steps`, and the module that computes the observation term."""
    embed_dim = config.diffusion_step_embed_dim
    encoder = weights / "diffusion_step_encoder"
    weight, bias = (torch.cat(tensors) for tensors in zip(*(block.film for block in unet.blocks), strict=True))
    phases = steps[:, None] * torch.exp(torch.arange(embed_dim // 2) * -math.log(10000) / (embed_dim // 2 - 1))
    embedding = functional.linear(torch.cat([phases.sin(), phases.cos()], 1), *(encoder / 1).pop_layer())
    embedding = functional.linear(functional.mish(embedding), *(encoder / 3).pop_layer())
    time_terms = functional.mish(embedding) @ weight[:, :embed_dim].T
    return time_terms, nn.Sequential(nn.Mish(), _build_linear(weight[:, embed_dim:], bias))


class CameraEncoder(nn.Module):
    """Encodes normalized images ``(B, 3, H, W)`` with a ResNet and a spatial softmax."""

    position_grid: Tensor

    def __init__(self, weights: StateDictView, config: LeRobotConfig) -> None:
        super().__init__()
        self.resize_shape = config.resize_shape
        self.crop_shape = config.crop_shape
        self.trunk = resnet.Trunk(3, resnet.build_group_norm if config.use_group_norm else resnet.FrozenBatchNorm)
        layer_indices = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
        split_names = {name: name.split(".", 1) for name in self.trunk.state_dict()}
        self.trunk.load_state_dict(
            {
                name: weights.pop_tensor(f"backbone.{layer_indices[layer]}.{suffix}")
                for name, (layer, suffix) in split_names.items()
            }
        )
        self.keypoints = _build_linear(*(weights / "pool.nets").pop_layer())
        self.out = _build_linear(*(weights / "out").pop_layer())
        self.register_buffer("position_grid", weights.pop_tensor("pool.pos_grid"))

    def forward(self, images: Tensor) -> Tensor:
        if self.resize_shape is not None:
            images = functional.interpolate(images, self.resize_shape, mode="bilinear", antialias=True)
        for axis, size in enumerate(self.crop_shape or (), start=2):
            images = images.narrow(axis, round((images.shape[axis] - size) / 2), size)
        attention = self.keypoints(self.trunk(images).flatten(2).mT).mT.softmax(-1)
        return self.out((attention @ self.position_grid).flatten(1)).relu()
