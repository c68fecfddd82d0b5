"""Guidance wraps a denoiser and changes its estimate. A constraint changes the iterate."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from deftly.diffusion.types import Constraint, Denoiser, Estimate, NoiseLevel
from deftly.errors import require
from deftly.geometry.spaces import Space

MIN_GUIDANCE_ALPHA = 1e-3
"""Below this `alpha`, the iterate is independent of the data, and a gradient's change to `clean` would be 0 / 0."""


def compose_denoisers(denoisers: Sequence[Denoiser], weights: Sequence[float]) -> Denoiser:
    """Return the weighted mean of several models' scores, which samples the product of ``density ** weight``.

    Raises:
        InputError: Unless `weights` has one value for each denoiser, and sums to 1.
    """
    require(
        len(denoisers) == len(weights) and math.isclose(sum(weights), 1, abs_tol=1e-6),
        f"Give one weight per model, summing to 1, not {list(weights)}.",
    )

    def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
        estimates = [denoiser(x, current_level, next_level) for denoiser in denoisers]
        clean = torch.stack([weight * estimate.clean for weight, estimate in zip(weights, estimates, strict=True)])
        noise = torch.stack([weight * estimate.noise for weight, estimate in zip(weights, estimates, strict=True)])
        return estimates[0]._replace(clean=clean.sum(0), noise=noise.sum(0))

    return denoise


def apply_classifier_free_guidance(conditional: Denoiser, unconditional: Denoiser, scale: float) -> Denoiser:
    """Extrapolate away from `unconditional` (Ho and Salimans 2022). A `scale` of 1 returns `conditional`."""
    return conditional if scale == 1 else compose_denoisers([conditional, unconditional], [scale, 1 - scale])


def _apply_autograd_guidance(
    denoiser: Denoiser, compute_log_factor: Callable[[Tensor, NoiseLevel, Estimate], Tensor]
) -> Denoiser:
    """Add the gradient of `compute_log_factor`, which returns ``(B,)``, to the score ``-noise / sigma``."""

    def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
        if current_level.alpha < MIN_GUIDANCE_ALPHA:
            return denoiser(x, current_level, next_level)
        is_differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            estimate = denoiser(x, current_level, next_level)
            log_factor = compute_log_factor(x, current_level, estimate)
            (gradient,) = torch.autograd.grad(log_factor.sum(), x, create_graph=is_differentiable)
        return _add_score_gradient(estimate, current_level, gradient)

    return denoise


def _add_score_gradient(estimate: Estimate, level: NoiseLevel, gradient: Tensor) -> Estimate:
    return estimate._replace(
        clean=estimate.clean + level.sigma**2 / level.alpha * gradient, noise=estimate.noise - level.sigma * gradient
    )


def apply_gradient_guidance(denoiser: Denoiser, compute_gradient: Callable[[Tensor, NoiseLevel], Tensor]) -> Denoiser:
    """Add ``compute_gradient(x, level)`` to the score. It is classifier guidance without autograd, so it exports."""

    def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
        estimate = denoiser(x, current_level, next_level)
        if current_level.alpha < MIN_GUIDANCE_ALPHA:
            return estimate
        return _add_score_gradient(estimate, current_level, compute_gradient(x, current_level))

    return denoise


def apply_classifier_guidance(
    denoiser: Denoiser, log_prob: Callable[[Tensor, NoiseLevel], Tensor], scale: float = 1.0
) -> Denoiser:
    """Guide towards a class (Dhariwal and Nichol 2021). `log_prob` maps noisy points to its log-probability, (B,)."""
    return _apply_autograd_guidance(denoiser, lambda x, level, _: scale * log_prob(x, level))


def apply_cost_guidance(denoiser: Denoiser, cost: Callable[[Tensor], Tensor], scale: float = 1.0) -> Denoiser:
    """Favor samples of low `cost`, which maps the clean estimate to ``(B,)`` (Chung et al. 2023). It is not a bound."""
    return _apply_autograd_guidance(denoiser, lambda _x, _level, estimate: -scale * cost(estimate.clean))


def build_inpainting_constraint(known: Tensor, mask: Tensor, noise: Tensor) -> Constraint:
    """Fix the entries where `mask` is True to the path from `noise` to `known`, so that they end exactly at `known`."""
    return lambda x, level: torch.where(mask, level.alpha * known + level.sigma * noise, x)


def project_estimate(denoiser: Denoiser, project: Callable[[Tensor, NoiseLevel], Tensor]) -> Denoiser:
    """Replace the clean estimate by ``project(clean, level)``. The sample is the last estimate, so it is projected."""

    def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
        estimate = denoiser(x, current_level, next_level)
        clean = project(estimate.clean, current_level)
        return estimate._replace(clean=clean, noise=(x - current_level.alpha * clean) / current_level.sigma)

    return denoise


def inpaint_prefix(denoiser: Denoiser, space: Space, known: Tensor, weight: Tensor) -> Denoiser:
    """Interpolate the clean estimate towards `known` by `weight`, from 0 to 1: soft inpainting.

    It is the guidance of real-time chunking (Black et al. 2025) with the identity as the denoiser's Jacobian,
    so that it needs no gradient. Entries of weight 1 end exactly at `known`.
    """

    def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
        estimate = denoiser(x, current_level, next_level)
        target = known if space.is_flat else space.get_chart_coordinates(x) + space.compute_tangent(known, x)
        delta = torch.where(weight > 0, weight * (target - estimate.clean), 0)
        return estimate._replace(
            clean=estimate.clean + delta, noise=estimate.noise - current_level.alpha / current_level.sigma * delta
        )

    return denoise


def clip_estimate(denoiser: Denoiser, limit: float, keep_noise: bool = False) -> Denoiser:
    """Clip the clean estimate to ±`limit`.

    With `keep_noise`, an Euler step ends at ``alpha·clipped + sigma·noise`` with the predicted noise, as in
    diffusers' DDIM. Otherwise the noise is recomputed from `x` and the clipped estimate.
    """

    def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
        estimate = denoiser(x, current_level, next_level)
        clean = estimate.clean.clamp(-limit, limit)
        kept_sigma = next_level.sigma * keep_noise
        noise = (x - current_level.alpha * clean - kept_sigma * estimate.noise) / (current_level.sigma - kept_sigma)
        return estimate._replace(clean=clean, noise=noise)

    return denoise
