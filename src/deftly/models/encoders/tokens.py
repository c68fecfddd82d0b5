"""Turns an encoder's tokens into a vector, and into tokens for a backbone."""

import math

import torch
from torch import Tensor, nn

MAX_CONCATENATED_VALUES = 1024
MAX_CONTEXT_TOKENS = 64
"""For each frame. Cross-attention to more would take a CPU longer than the rest of the backbone."""
POOL_QUERY_COUNT = 8
POOL_VALUE_DIM = 16


def _flatten_grid(tokens: Tensor) -> Tensor:
    return tokens.flatten(1, -2)


class AttentionPool(nn.Module):
    """Learned queries attend to tokens ``(B, ..., D)``. With `token_count`, the values have position embeddings."""

    def __init__(self, token_dim: int, token_count: int | None) -> None:
        super().__init__()
        self.logits = nn.Linear(token_dim, POOL_QUERY_COUNT)
        self.values = nn.Linear(token_dim, POOL_VALUE_DIM)
        self.position = nn.Parameter(torch.randn(1, token_count or 1, POOL_VALUE_DIM))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = _flatten_grid(tokens)
        return (self.logits(tokens).softmax(1).mT @ (self.values(tokens) + self.position)).flatten(1)


def build_default_pool(example_tokens: Tensor, is_ordered: bool) -> nn.Module:
    """Return the pooling for an encoder without `pool_tokens`. The tokens of a point cloud have no order."""
    _, token_count, token_dim = _flatten_grid(example_tokens).shape
    if token_count == 1 or (is_ordered and token_count * token_dim <= MAX_CONCATENATED_VALUES):
        return nn.Flatten()
    return AttentionPool(token_dim, token_count if is_ordered else None)


class TokenProjection(nn.Module):
    """Maps an encoder's tokens ``(B · frames, ..., D)`` to position-embedded tokens ``(B, token_count, width)``.

    A large grid is average-pooled. With a token per point, evenly spaced indices are used, since the points may be
    sorted spatially.
    """

    def __init__(self, example_tokens: Tensor, frame_count: int, width: int, point_count: int | None) -> None:
        super().__init__()
        self.frame_count = frame_count
        self.has_token_per_point = example_tokens.shape[1] == point_count
        self.stride = 1
        if example_tokens.ndim == 4:
            rows, columns = example_tokens.shape[1:3]
            while math.ceil(rows / self.stride) * math.ceil(columns / self.stride) > MAX_CONTEXT_TOKENS:
                self.stride += 1
        _, count, token_dim = self._reduce_tokens(example_tokens).shape
        self.token_count = frame_count * count
        self.projection = nn.Sequential(nn.Linear(token_dim, width), nn.LayerNorm(width))
        self.position = nn.Parameter(0.3 * torch.randn(1, frame_count, 1 if point_count else count, width))

    def _reduce_tokens(self, tokens: Tensor) -> Tensor:
        if self.stride > 1:
            pooled = nn.functional.avg_pool2d(tokens.permute(0, 3, 1, 2), self.stride, ceil_mode=True)
            tokens = pooled.permute(0, 2, 3, 1)
        if self.has_token_per_point and (count := tokens.shape[1]) > MAX_CONTEXT_TOKENS:
            indices = torch.arange(MAX_CONTEXT_TOKENS, device=tokens.device) * (count - 1) // (MAX_CONTEXT_TOKENS - 1)
            return tokens.index_select(1, indices)
        return _flatten_grid(tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        projected = self.projection(self._reduce_tokens(tokens)).unflatten(0, (-1, self.frame_count))
        return (projected + self.position).flatten(1, 2)
