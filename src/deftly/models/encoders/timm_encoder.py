"""Any timm model as a fine-tuned image encoder. It needs the extra `pretrained`."""

import re
from typing import Any, Self

from torch import Tensor, nn

from deftly.errors import InputError, require, require_extra
from deftly.hub import WEIGHTS_FILENAME, PretrainedModel
from deftly.models.encoders.image import SpatialSoftmax

MAX_STRIDE = 16
"""In pixels. A coarser feature map cannot locate a small object."""


def _create_trunk(architecture: str, **options: Any) -> Any:
    require_extra("timm", "pretrained")
    import timm

    # timm reads a prefix such as hf-hub: as a download, which a stored run must not be able to request.
    require(re.fullmatch(r"\w+", architecture) and timm.is_model(architecture), f"timm has no model {architecture!r}.")
    try:
        return timm.create_model(architecture, features_only=True, **options)
    except RuntimeError as error:
        raise InputError(f"timm cannot extract feature maps with {architecture!r}: {error}") from None


class TimmTrunk(nn.Module):
    """Maps ``(B, 3, H, W)`` to a feature map ``(B, rows, columns, channel_count)``."""

    is_pretrained = True

    def __init__(self, architecture: str) -> None:
        super().__init__()
        self.architecture = architecture
        strides = _create_trunk(architecture).feature_info.reduction()
        level = max((index for index, stride in enumerate(strides) if stride <= MAX_STRIDE), default=0)
        self.options = {"out_indices": (level - len(strides),)}
        self.model = _create_trunk(architecture, **self.options)
        self.channel_count = self.model.feature_info.channels()[0]

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that BatchNorm keeps pretraining's statistics."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        config = self.model.pretrained_cfg
        if config.get("fixed_input_size"):
            images = nn.functional.interpolate(images, config["input_size"][1:], mode="bilinear")
        features = self.model(images)[0]
        is_channels_last = str(getattr(self.model, "output_fmt", "")).endswith("NHWC")
        return features if is_channels_last else features.permute(0, 2, 3, 1)


class TimmEncoder(nn.Module):
    def __init__(self, architecture: str) -> None:
        super().__init__()
        self.trunk = TimmTrunk(architecture)
        self.keypoints = SpatialSoftmax(self.trunk.channel_count)

    def forward(self, images: Tensor) -> Tensor:
        return self.trunk(images)

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        return self.keypoints(tokens)

    def load_pretrained(self, source: PretrainedModel) -> None:
        overlay = {"file": str(source.get_directory() / WEIGHTS_FILENAME)}
        model = _create_trunk(
            self.trunk.architecture, pretrained=True, pretrained_cfg_overlay=overlay, **self.trunk.options
        )
        self.trunk.model.load_state_dict(model.state_dict())
        self.pretrained_config = source.read_config().get("pretrained_cfg", {})
        """Has the `mean` and `std` of the colors that it was trained on."""
