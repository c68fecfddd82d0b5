"""The torch modules of the encoder and the backbone."""

import torch
from torch import Tensor, nn

import deftly


class BatchNormCNN(nn.Sequential):
    """Maps images ``(B, input_channels, H, W)`` to a grid of tokens ``(B, H / 8, W / 8, channels)``."""

    def __init__(self, input_channels: int, channels: int) -> None:
        super().__init__()
        for layer_inputs in (input_channels, channels, channels):
            self.append(nn.Conv2d(layer_inputs, channels, kernel_size=3, stride=2, padding=1, bias=False))
            self.append(nn.BatchNorm2d(channels))
            self.append(nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).permute(0, 2, 3, 1)


class MixerBlock(nn.Module):
    """Mixes the steps of a chunk linearly, attends to the context, and applies an MLP to each step."""

    def __init__(self, length: int, width: int, head_count: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.step_mixing = nn.Linear(length, length)
        self.attention = nn.MultiheadAttention(width, head_count, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, x: Tensor, tokens: Tensor, padding_mask: Tensor | None) -> Tensor:
        x = x + self.step_mixing(self.norms[0](x).mT).mT
        x = x + self.attention(self.norms[1](x), tokens, tokens, padding_mask, need_weights=False)[0]
        return x + self.mlp(self.norms[2](x))


class AttentionMixer(nn.Module):
    """Maps noisy chunks ``(B, length, input_dim)`` to predictions ``(B, length, output_dim)``."""

    def __init__(self, shape: deftly.BackboneShape, head_count: int) -> None:
        super().__init__()
        self.input_projection = nn.Linear(shape.input_dim, shape.width)
        self.time_embedding = nn.Sequential(nn.Linear(2, shape.width), nn.SiLU(), nn.Linear(shape.width, shape.width))
        self.position = nn.Parameter(0.1 * torch.randn(1, shape.length, shape.width))
        self.blocks = nn.ModuleList(MixerBlock(shape.length, shape.width, head_count) for _ in range(shape.depth))
        self.output_projection = nn.Linear(shape.width, shape.output_dim)

    def forward(self, sample: Tensor, time: Tensor, context: deftly.Context) -> Tensor:
        condition = (context.vector + self.time_embedding(time))[:, None]
        tokens = condition if context.tokens is None else context.tokens  # a policy without sensors has no tokens
        padding_mask = None if context.mask is None else ~context.mask
        x = self.input_projection(sample) + self.position + condition
        for block in self.blocks:
            x = block(x, tokens, padding_mask)
        return self.output_projection(x)
