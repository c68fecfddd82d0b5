"""A learned source distribution for the flow, after BRIDGeR (Chen et al. 2024)."""

import torch
from torch import Tensor, nn

from deftly.randomness import sample_uniform

COMPONENT_COUNT = 8
MIN_STD = 0.3
"""A broad source changes little during training, so the flow's input distribution stays nearly stationary."""


class MixtureSource(nn.Module):
    """A mixture of Gaussians over points ``(B, T, D)``, fitted to the data given the context ``(B, C)``."""

    def __init__(self, context_dim: int, length: int, point_dim: int) -> None:
        super().__init__()
        self.shape = (length, point_dim)
        self.head = nn.Linear(context_dim, COMPONENT_COUNT * (1 + 2 * length * point_dim))

    def _predict_components(self, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return log-weights ``(B, K)``, and means and standard deviations ``(B, K, T, D)``."""
        output = self.head(nn.functional.silu(context)).to(self.head.weight.dtype).unflatten(1, (COMPONENT_COUNT, -1))
        mean, raw_std = output[..., 1:].unflatten(2, (2, *self.shape)).unbind(2)
        return output[..., 0].log_softmax(1), mean, MIN_STD + nn.functional.softplus(raw_std)

    def forward(self, context: Tensor, noise: Tensor) -> Tensor:
        """Turn standard normal `noise` ``(B, T, D)`` into a sample of the source."""
        log_weights, mean, std = self._predict_components(context)
        # The low-order digits of one noise value are uniform and independent of its magnitude, so they select the
        # component without another input. Components are sorted by weight, so that zero noise selects the largest.
        uniform = (1024 * noise[:, 0, :1]).remainder(1)
        weights, order = log_weights.exp().topk(COMPONENT_COUNT)
        rank = (weights.cumsum(1)[:, :-1] <= uniform).sum(1, keepdim=True)
        return _sample_component(mean, std, order.gather(1, rank), noise)

    def sample_coupling(
        self, context: Tensor, clean: Tensor, noise: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return a source sample to pair with `clean` in training, and the source's loss per element, ``(B, 1)``.

        The component is sampled from its posterior given `clean`, so that paths do not cross between modes.
        """
        log_weights, mean, std = self._predict_components(context)
        log_joint = log_weights - (((clean[:, None] - mean) / std).square() / 2 + (std / MIN_STD).log()).sum((2, 3))
        exponential = -torch.log1p(-sample_uniform(generator, *log_joint.shape)).to(log_joint)
        component = (log_joint - exponential.log()).argmax(1, keepdim=True)  # Gumbel-max sampling
        source = _sample_component(mean, std, component, noise).detach()
        return source, -log_joint.logsumexp(1, keepdim=True) / clean[0].numel()


def _sample_component(mean: Tensor, std: Tensor, component: Tensor, noise: Tensor) -> Tensor:
    one_hot = component == torch.arange(COMPONENT_COUNT, device=component.device)
    return (one_hot[..., None, None] * (mean + std * noise[:, None])).sum(1)
