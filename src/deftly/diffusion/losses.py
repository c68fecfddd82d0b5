"""Training losses. Each maps clean points ``(B, T, D)`` and their noise to a loss ``(B, T)``."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from deftly.diffusion.samplers import compute_posterior_sensitivity, compute_posterior_variance
from deftly.diffusion.types import Conditioning, map_context
from deftly.randomness import sample_uniform
from deftly.registry import register_component

if TYPE_CHECKING:
    from deftly.diffusion.model import DiffusionModel

MAX_SHORTCUTS = 16
"""A shortcut model learns jumps down to 1/16 of the path. Shorter ones use the instantaneous velocity."""


class DiffusionBatch(NamedTuple):
    """What a loss is computed from."""

    clean: Tensor
    """Data points ``(B, T, D)``."""
    noise: Tensor
    """The point of the source distribution that each is paired with, ``(B, T, D)``."""
    context: Conditioning
    generator: torch.Generator


class Loss(Protocol):
    """A component of the kind ``loss``."""

    def compute_loss(self, model: "DiffusionModel", batch: DiffusionBatch) -> Tensor:
        """Return the loss ``(B, T)``. `model.compute_error(batch)` gives the usual residual."""


@register_component("loss", "denoising")
@dataclass(frozen=True)
class DenoisingLoss:
    """Score matching, DDPM's simple loss, EDM's and flow matching's, which differ only in the target."""

    def compute_loss(self, model: "DiffusionModel", batch: DiffusionBatch) -> Tensor:
        return model.compute_error(batch).square().mean(-1)


@register_component("loss", "regression")
@dataclass(frozen=True)
class RegressionLoss:
    """The baseline: predict the data from the context alone, which yields the mean of all modes."""

    def compute_loss(self, model: "DiffusionModel", batch: DiffusionBatch) -> Tensor:
        return model.compute_error(batch, batch.clean.new_ones(len(batch.clean))).square().mean(-1)


@register_component("loss", "second-order")
@dataclass(frozen=True)
class SecondOrderLoss:
    """Matches the sequence's velocity and acceleration as well as its position (Nguyen et al. 2025, FlowMP)."""

    derivative_weight: float = 0.3

    def compute_loss(self, model: "DiffusionModel", batch: DiffusionBatch) -> Tensor:
        error = model.compute_error(batch)
        loss = error.square().mean(-1)
        for order in range(1, min(3, error.shape[1])):
            # Differencing multiplies the variance of white noise by 2, then 6, which would dominate the loss.
            gain = math.comb(2 * order, order)
            loss = loss + self.derivative_weight / gain * error.diff(order, dim=1).square().mean((1, 2))[:, None]
        return loss


@register_component("loss", "hybrid")
@dataclass(frozen=True)
class HybridLoss:
    """Improved DDPM (Nichol and Dhariwal 2021): the simple loss, and a variational term for the variance alone."""

    def compute_loss(self, model: "DiffusionModel", batch: DiffusionBatch) -> Tensor:
        x, level, target = model.add_noise(batch)
        estimate = model.build_denoiser(batch.context)(x, level, level)
        compute_output = model.parameterization.compute_output
        error = compute_output(estimate, level) - compute_output(target, level)
        # A step of t/5, about as long as those in sampling, keeps the two variance bounds well apart.
        next_level = model.process.get_level(0.8 * level.t)
        min_variance = compute_posterior_variance(level, next_level)
        variance = compute_posterior_variance(level, next_level, estimate.variance_weight)
        mean_error = compute_posterior_sensitivity(level, next_level) * (estimate.clean.detach() - target.clean)
        divergence = ((variance / min_variance).log() + (min_variance + mean_error**2) / variance - 1) / 2
        return (error.square() + divergence.clamp(max=10)).mean(-1)


@register_component("loss", "shortcut")
@dataclass(frozen=True)
class ShortcutLoss:
    """Frans et al. (2025): a quarter of the batch learns that one jump equals two of half its length."""

    def compute_loss(self, model: "DiffusionModel", batch: DiffusionBatch) -> Tensor:
        batch_size = len(batch.clean)
        count = batch_size // 4  # the rows that learn jumps
        jump_counts = ((MAX_SHORTCUTS + 1) ** sample_uniform(batch.generator, count)).floor().clamp(max=MAX_SHORTCUTS)
        start_times = 1 - (sample_uniform(batch.generator, count) * jump_counts).floor() / jump_counts
        times = torch.cat([start_times, model.process.sample_training_times(batch_size - count, batch.generator)])
        x, level, true_estimate = model.add_noise(batch, times)
        jump = torch.cat([1 / jump_counts, jump_counts.new_zeros(batch_size - count)]).to(x).view(-1, 1, 1)
        target = model.parameterization.compute_output(true_estimate, level)
        with torch.no_grad():
            start, middle, end = (
                model.process.get_level((level.t - fraction * jump)[:count]) for fraction in (0, 0.5, 1)
            )
            context = map_context(lambda part: part.expand(batch_size, *part.shape[1:])[:count], batch.context)
            first = model(x[:count], start, middle, context)
            second = model(model.space.apply_tangent(x[:count], (middle.t - start.t) * first), middle, end, context)
        target = torch.cat([(first + second) / 2, target[count:]])
        return (model(x, level, model.process.get_level(level.t - jump), batch.context) - target).square().mean(-1)
