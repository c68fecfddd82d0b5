"""Shifts and scales that are fitted to the data and saved with the weights."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

MAX_NORMALIZED_VALUE = 10.0
"""The maximum magnitude of a normalized training value."""


class Moments(NamedTuple):
    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def from_batches(cls, batches: Iterable[Tensor]) -> "Moments":
        """Compute the moments over the first axis of all `batches`, in float64."""
        sizes = []
        rows = []
        for batch in map(Tensor.double, batches):
            sizes.append(len(batch))
            rows.append((batch.mean(0), batch.var(0, correction=0), batch.amin(0), batch.amax(0)))
        means, variances, lows, highs = map(torch.stack, zip(*rows, strict=True))
        weights = means.new_tensor(sizes) / sum(sizes)
        mean = torch.tensordot(weights, means, 1)
        variance = torch.tensordot(weights, variances + (means - mean) ** 2, 1)
        return cls(mean, variance.sqrt(), lows.amin(0), highs.amax(0))


class Normalizer(nn.Module):
    """Standardizes each element. One that was constant in the data carried no information, and always maps to 0."""

    mean: Tensor
    scale: Tensor
    gain: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("gain", torch.ones(shape))

    def fit(self, moments: Moments, min_scale: Tensor | None = None) -> None:
        """Fit to `moments`. `min_scale` keeps the drift of a nearly constant element from being amplified."""
        max_deviation = torch.maximum(moments.high - moments.mean, moments.mean - moments.low)
        scale = torch.maximum(moments.std, max_deviation / MAX_NORMALIZED_VALUE)
        scale = scale.clamp(min=0 if min_scale is None else min_scale)
        is_variable = max_deviation > 1e-6 * moments.mean.abs() + 1e-30
        self.mean.copy_(moments.mean)
        self.scale.copy_(torch.where(is_variable, scale, 0))
        self.gain.copy_(torch.where(is_variable, 1 / scale, 0))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.gain

    def denormalize(self, normalized: Tensor) -> Tensor:
        return normalized * self.scale + self.mean
