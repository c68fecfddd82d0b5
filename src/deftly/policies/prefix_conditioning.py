"""Training-time conditioning on the actions that execute while a chunk is computed (Black et al. 2025b)."""

import torch
from torch import Tensor, nn

from deftly.randomness import sample_integers


class PrefixEncoder(nn.Module):
    """Maps up to `max_delay` leading steps of a normalized chunk to an offset of the context vector."""

    def __init__(self, max_delay: int, sample_dim: int, width: int) -> None:
        super().__init__()
        self.max_delay = max_delay
        self.linear = nn.Linear(max_delay * (sample_dim + 1), width, bias=False)

    def forward(self, chunk: Tensor, is_known: Tensor) -> Tensor:
        """Return ``(B, width)`` for `chunk` ``(B, horizon, C)`` and `is_known` ``(B, horizon)``: 0 if none is known."""
        steps = nn.functional.pad(chunk[:, : self.max_delay], (0, 1), value=1.0)
        return self.linear(torch.where(is_known[:, : self.max_delay, None], steps, 0).flatten(1))

    def encode_random_prefix(self, chunk: Tensor, generator: torch.Generator) -> Tensor:
        """Reveal no step in half of the examples, and otherwise a uniformly distributed number of them."""
        delays = sample_integers(generator, 2 * self.max_delay, len(chunk), 1) + 1 - self.max_delay
        return self(chunk, torch.arange(self.max_delay, device=chunk.device) < delays.to(chunk.device))
