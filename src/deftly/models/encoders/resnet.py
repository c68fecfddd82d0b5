"""ResNet-18 (He et al. 2016) with spatial softmax, as in Diffusion Policy. Weight names are timm's."""

from collections.abc import Callable

import safetensors.torch
import torch
from torch import Tensor, nn

from deftly.errors import InputError
from deftly.hub import WEIGHTS_FILENAME, PretrainedModel
from deftly.models.encoders.image import SpatialSoftmax

NormFactory = Callable[[int], nn.Module]
IMAGENET_MEAN = (0.485, 0.456, 0.406)
"""Of ImageNet's RGB values in [0, 1], as is `IMAGENET_STD`."""
IMAGENET_STD = (0.229, 0.224, 0.225)


class FrozenBatchNorm(nn.Module):
    """Keeps pretraining's statistics, so that no example depends on the rest of its batch."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


def build_group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(channels // 16, channels)


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, norm: NormFactory) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = norm(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = norm(out_channels)
        shortcut = (
            (nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), norm(out_channels)) if stride > 1 else ()
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class Trunk(nn.Module):
    """Maps ``(B, C, H, W)`` to ``(B, 512, H / 32, W / 32)``."""

    uses_low_learning_rate = True
    is_pretrained = False

    def __init__(self, channels: int, norm: NormFactory) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
        self.bn1 = norm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_BasicBlock(max(width // 2, 64), width, norm), _BasicBlock(width, width, norm))
            for width in (64, 128, 256, 512)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


class ResNet18(nn.Module):
    def __init__(self, channels: int, pretrained: bool) -> None:
        super().__init__()
        self.trunk = Trunk(channels, FrozenBatchNorm if pretrained else build_group_norm)
        self.trunk.is_pretrained = pretrained
        self.keypoints = SpatialSoftmax(512)

    def forward(self, images: Tensor) -> Tensor:
        return self.trunk(images).permute(0, 2, 3, 1)

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        return self.keypoints(tokens)

    def load_pretrained(self, source: PretrainedModel) -> None:
        try:
            weights = safetensors.torch.load_file(source.get_directory() / WEIGHTS_FILENAME)
            self.trunk.load_state_dict({name: weights[name] for name in self.trunk.state_dict()})
        except (KeyError, RuntimeError):
            raise InputError(f"{source.name} is not a ResNet-18 with timm's parameter names.") from None
