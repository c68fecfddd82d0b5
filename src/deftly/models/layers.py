"""Layers that several networks use."""

import torch
from torch import Tensor, nn


def build_mlp(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_dim, hidden_dim), nn.SiLU(), nn.Linear(hidden_dim, output_dim))


class TimeEmbedding(nn.Module):
    """Maps times ``(B, 2)`` in [0, 1] to ``(B, width)``, through low-frequency sinusoids."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, 1.5, 8), persistent=False)
        self.linear = nn.Linear(32, width)

    def forward(self, time: Tensor) -> Tensor:
        phase = (time.unsqueeze(-1) * self.frequencies).flatten(1)
        return self.linear(torch.cat([phase.sin(), phase.cos()], -1))
