"""Transformers with a token per action. Both attend to the encoders' tokens, if there are any."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from deftly.diffusion.types import Context
from deftly.models.backbones.base import BackboneShape
from deftly.models.backbones.config import HEAD_COUNT
from deftly.models.layers import TimeEmbedding, build_mlp

VECTOR_TOKEN_COUNT = 3
"""How many tokens the context vector is projected to."""


class Attention(nn.Module):
    """Tokens ``(B, T, C)`` attend to `memory` ``(B, S, C)``, where `mask` ``(B, S)`` is True."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, memory: Tensor, mask: Tensor | None = None) -> Tensor:
        projections = (self.query(x), *self.key_value(memory).chunk(2, -1))
        query, key, value = (projection.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2) for projection in projections)
        attended = functional.scaled_dot_product_attention(
            query, key, value, None if mask is None else mask[:, None, None]
        )
        return self.output(attended.transpose(1, 2).flatten(2))


class _TransformerBase(nn.Module):
    """The embeddings of the actions and of the time, and the output layer."""

    def __init__(self, shape: BackboneShape) -> None:
        super().__init__()
        self.embed = nn.Linear(shape.input_dim, shape.width)
        self.time = TimeEmbedding(shape.width)
        self.position = nn.Parameter(0.3 * torch.randn(1, shape.length, shape.width))
        self.head = nn.Sequential(nn.LayerNorm(shape.width), nn.Linear(shape.width, shape.output_dim))


class _DecoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.self_attention = Attention(width)
        self.cross_attention = Attention(width)
        self.feed_forward = build_mlp(width, 4 * width, width)

    def forward(self, x: Tensor, memory: Tensor, mask: Tensor | None) -> Tensor:
        normalized = self.norms[0](x)
        x = x + self.self_attention(normalized, normalized)
        x = x + self.cross_attention(self.norms[1](x), memory, mask)
        return x + self.feed_forward(self.norms[2](x))


class CrossAttentionTransformer(_TransformerBase):
    """As in Diffusion Policy (Chi et al. 2023): the actions attend to tokens of the time and the context."""

    def __init__(self, shape: BackboneShape) -> None:
        super().__init__(shape)
        self.tokens = nn.Linear(shape.width, VECTOR_TOKEN_COUNT * shape.width)
        self.layers = nn.ModuleList(_DecoderLayer(shape.width) for _ in range(shape.depth))

    def forward(self, sample: Tensor, time: Tensor, context: Context) -> Tensor:
        tokens = self.tokens(context.vector).unflatten(1, (VECTOR_TOKEN_COUNT, -1))
        time_token = self.time(time).unsqueeze(1).expand(tokens.shape[0], -1, -1)
        memory = torch.cat([time_token, tokens, *([] if context.tokens is None else [context.tokens])], 1)
        mask = None if context.mask is None else functional.pad(context.mask, (1 + VECTOR_TOKEN_COUNT, 0), value=True)
        x = self.embed(sample) + self.position
        for layer in self.layers:
            x = layer(x, memory, mask)
        return self.head(x)


class _AdaptiveLayer(nn.Module):
    def __init__(self, width: int, has_tokens: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.self_attention = Attention(width)
        self.feed_forward = build_mlp(width, 4 * width, width)
        self.modulation = nn.Linear(width, 6 * width)
        self.cross_attention = Attention(width) if has_tokens else None
        # With zero gates and a zero output projection, the layer starts as the identity.
        for layer in (self.modulation, *([self.cross_attention.output] if self.cross_attention else [])):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, condition: Tensor, context: Context) -> Tensor:
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = self.modulation(condition).chunk(6, -1)
        normalized = self.norm(x) * (1 + scale) + shift
        x = x + gate * self.self_attention(normalized, normalized)
        if self.cross_attention is not None:
            x = x + self.cross_attention(self.norm(x), context.tokens, context.mask)
        return x + mlp_gate * self.feed_forward(self.norm(x) * (1 + mlp_scale) + mlp_shift)


class DiT(_TransformerBase):
    """Peebles and Xie (2023), with adaLN-Zero: the time and the context vector scale, shift and gate each layer."""

    def __init__(self, shape: BackboneShape) -> None:
        super().__init__(shape)
        self.layers = nn.ModuleList(_AdaptiveLayer(shape.width, shape.has_tokens) for _ in range(shape.depth))

    def forward(self, sample: Tensor, time: Tensor, context: Context) -> Tensor:
        condition = functional.silu(self.time(time) + context.vector).unsqueeze(1)
        x = self.embed(sample) + self.position
        for layer in self.layers:
            x = layer(x, condition, context)
        return self.head(x)
