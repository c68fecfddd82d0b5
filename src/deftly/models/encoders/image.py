"""Image encoders. Each maps normalized images ``(B, C, H, W)`` to a grid of tokens ``(B, rows, columns, D)``."""

import torch
from torch import Tensor, nn

from deftly.transforms.precision import disable_autocast

MAX_CONCATENATED_TOKENS = 24


class SpatialSoftmax(nn.Module):
    """Spatial softmax (Levine et al. 2016) over a feature map ``(B, H, W, C)``.

    Each keypoint also pools a few values with its weights, which can refine its position or signal no detection.
    """

    def __init__(self, channels: int, keypoint_count: int = 32, value_count: int = 2, sharpness: float = 1.0) -> None:
        super().__init__()
        self.sharpness = sharpness
        self.keypoint_count = keypoint_count
        self.heads = nn.Linear(channels, keypoint_count * (1 + value_count))

    def forward(self, features: Tensor) -> Tensor:
        rows, columns = (torch.linspace(-2, 2, side, device=features.device) for side in features.shape[1:3])
        positions = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1).flatten(0, 1)
        heads = self.heads(features).flatten(1, 2).transpose(1, 2)
        with disable_autocast(features):  # bfloat16 would round a position by half a pixel
            heads = heads.float().contiguous().unflatten(1, (-1, self.keypoint_count))
            weights = (self.sharpness * heads[:, 0]).softmax(-1)
            return torch.cat(
                [(weights @ positions).flatten(1), (weights[:, None] * heads[:, 1:]).sum(-1).flatten(1)], 1
            )


class SmallCNN(nn.Module):
    """Its first layer takes whole 4×4 patches, so that nothing is computed at full resolution."""

    def __init__(self, channels: int, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, width, 4, 4)
        self.down = nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.blocks = nn.ModuleList(nn.Conv2d(2 * width, 2 * width, 3, 1, 1) for _ in range(2))
        self.keypoints = SpatialSoftmax(2 * width)
        for layer in (self.stem, self.down):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, images: Tensor) -> Tensor:
        x = self.down(self.stem(images).relu()).relu()
        for block in self.blocks:
            x = x + block(x).relu()
        return x.permute(0, 2, 3, 1)

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        return self.keypoints(tokens)


class TokenPool(nn.Module):
    """Projects a frozen model's normalized tokens ``(B, H, W, C)``. Pools by concatenation, or many by keypoints."""

    def __init__(self, height: int, width: int, channels: int) -> None:
        super().__init__()
        self.narrow = nn.Sequential(nn.Linear(channels, 64), nn.SiLU())
        self.pool = nn.Flatten() if height * width <= MAX_CONCATENATED_TOKENS else SpatialSoftmax(64)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.narrow(tokens)

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        return self.pool(tokens)
