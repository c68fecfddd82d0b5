"""A residual MLP over the flattened sequence: the fastest backbone on a CPU."""

from torch import Tensor, nn

from deftly.diffusion.types import Conditioning, get_context_vector
from deftly.models.layers import TimeEmbedding, build_mlp


class ResidualMLP(nn.Module):
    def __init__(self, length: int, input_dim: int, output_dim: int, width: int, depth: int) -> None:
        super().__init__()
        self.shape = (length, output_dim)
        self.embed = nn.Linear(length * input_dim, width)
        self.time = TimeEmbedding(width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), build_mlp(width, 4 * width, width)) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, length * output_dim))

    def forward(self, sample: Tensor, time: Tensor, context: Conditioning) -> Tensor:
        hidden = self.embed(sample.flatten(1)) + self.time(time) + get_context_vector(context)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden).unflatten(1, self.shape)
