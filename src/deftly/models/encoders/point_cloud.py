"""Point cloud encoders. Each maps ``(B, N, C)`` to tokens. The first three columns are normalized positions."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from deftly.transforms.precision import disable_autocast

FEATURE_DIM = 64
CENTER_COUNT = 64
NEIGHBOR_COUNT = 12
HEAD_COUNT = 4
FREQUENCY_COUNT = 4
QUERY_COUNT = 4


def _build_relu_mlp(*widths: int) -> nn.Sequential:
    layers = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _append_compressed_positions(points: Tensor) -> Tensor:
    """Append a radially compressed copy of each position, with most resolution at the origin: the end effector."""
    positions = points[..., :3]
    return torch.cat([points, 2 * positions / (0.3 + positions.norm(dim=-1, keepdim=True))], -1)


class PointNet(nn.Module):
    """DP3's encoder (Ze et al. 2024): a three-layer MLP per point, max pooling, and a projection."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.points = _build_relu_mlp(channels + 3, 64, 64, 128)
        self.head = nn.Sequential(nn.Linear(128, FEATURE_DIM), nn.LayerNorm(FEATURE_DIM))

    def forward(self, points: Tensor) -> Tensor:
        return self.points(_append_compressed_positions(points))

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        return self.head(tokens.max(1).values)


class SetAbstraction(nn.Module):
    """The first points are centers, each encoded from its nearest neighbors (Qi et al. 2017, PointNet++)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.local = _build_relu_mlp(channels, 32, FEATURE_DIM)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centers ``(B, K, C)`` and their translation-invariant features ``(B, K, SIZE)``."""
        centers = points[:, :CENTER_COUNT]
        positions = points[..., :3]
        with disable_autocast(points):
            scores = 2 * centers[..., :3] @ positions.mT - positions.square().sum(-1)[:, None]
        indices = scores.topk(NEIGHBOR_COUNT, sorted=False).indices.flatten(1)
        groups = points.gather(1, indices[..., None].expand(-1, -1, points.shape[2])).unflatten(1, (-1, NEIGHBOR_COUNT))
        offsets = 6 * (groups[..., :3] - centers[:, :, None, :3])
        return centers, self.local(torch.cat([offsets, groups[..., 3:]], -1)).max(2).values


class LocalPointNet(nn.Module):
    """A PointNet over neighborhoods, so that local shape distinguishes the parts of the scene."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.patches = SetAbstraction(channels)
        self.whole = PointNet(channels + FEATURE_DIM)

    def forward(self, points: Tensor) -> Tensor:
        return self.whole(torch.cat(self.patches(points), -1))

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        return self.whole.pool_tokens(tokens)


def apply_rotary_embedding(x: Tensor, positions: Tensor) -> Tensor:
    """Rotate channel pairs of `x` ``(B, heads, N, 6 · FREQUENCY_COUNT)`` in proportion to `positions` ``(B, N, 3)``.

    The dot product of two rotated vectors then depends on their positions only through their difference.
    """
    frequencies = 2.0 ** torch.arange(-1, FREQUENCY_COUNT - 1, device=x.device)
    angles = (positions[:, None, :, :, None] * frequencies).flatten(3)
    real, imaginary = x.chunk(2, -1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


class SceneTokens(nn.Module):
    """Queries at the origin attend to tokens of the scene by relative position (Ke et al. 2024, 3D Diffuser Actor).

    Each head returns the attended features and the attended position.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.patches = SetAbstraction(channels)
        self.head_dim = 6 * FREQUENCY_COUNT
        self.project = nn.Linear(FEATURE_DIM, 3 * HEAD_COUNT * self.head_dim)
        self.merge = nn.Linear(HEAD_COUNT * self.head_dim, FEATURE_DIM)
        self.key_value = nn.Linear(FEATURE_DIM, HEAD_COUNT * (self.head_dim + 4))
        self.query = nn.Parameter(torch.randn(HEAD_COUNT, QUERY_COUNT, self.head_dim))
        self.head = nn.Linear(HEAD_COUNT * QUERY_COUNT * (4 + 6), FEATURE_DIM)

    def forward(self, points: Tensor) -> Tensor:
        centers, tokens = self.patches(points)
        positions = centers[..., :3]
        query, key, value = self.project(tokens).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2).chunk(3, -1)
        logits = (
            apply_rotary_embedding(query, positions) @ apply_rotary_embedding(key, positions).mT / self.head_dim**0.5
        )
        attended = logits.softmax(-1) @ value
        return torch.cat([positions, tokens + self.merge(attended.transpose(1, 2).flatten(2))], -1)

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        positions, tokens = tokens.split([3, FEATURE_DIM], -1)
        key, value = self.key_value(tokens).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2).split([self.head_dim, 4], -1)
        weights = (self.query @ apply_rotary_embedding(key, positions).mT / self.head_dim**0.5).softmax(-1)
        attended = torch.cat([weights @ value, weights @ _append_compressed_positions(positions)[:, None]], -1)
        return self.head(attended.flatten(1))
