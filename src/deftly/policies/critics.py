"""Value networks."""

import torch
from torch import Tensor, nn

from deftly.transforms.precision import disable_autocast

HIDDEN_DIM = 128


class Critic(nn.Module):
    """Maps inputs ``(B, ...)``, concatenated, to the values ``(member_count, B)`` of independent networks."""

    def __init__(self, input_dim: int, member_count: int = 2, width: int = HIDDEN_DIM, depth: int = 3) -> None:
        super().__init__()

        def build_member() -> nn.Module:
            sizes = [input_dim, *[width] * (depth - 1)]
            layers = [layer for size in sizes for layer in (nn.Linear(size, width), nn.LayerNorm(width), nn.SiLU())]
            return nn.Sequential(*layers, nn.Linear(width, 1))

        self.members = nn.ModuleList(build_member() for _ in range(member_count))

    def forward(self, *inputs: Tensor) -> Tensor:
        concatenated = torch.cat([tensor.flatten(1) for tensor in inputs], 1)
        with disable_autocast(concatenated):  # actions differ in value by less than bfloat16 resolves
            return torch.stack([member(concatenated.float())[:, 0] for member in self.members])
