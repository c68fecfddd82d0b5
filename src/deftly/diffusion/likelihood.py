"""The log-likelihood of the probability-flow ODE (Song et al. 2021), by running the solver from data to noise."""

import math

import torch
from torch import Tensor

from deftly.diffusion.grids import build_karras_grid
from deftly.diffusion.samplers import Heun
from deftly.diffusion.schedules import Process
from deftly.diffusion.solver import Solver
from deftly.diffusion.types import Denoiser, Estimate, NoiseLevel
from deftly.geometry.spaces import Euclidean


def compute_log_likelihood(
    denoiser: Denoiser,
    process: Process,
    clean: Tensor,
    step_count: int = 64,
    probes: Tensor | None = None,
    start: float = 1.0,
) -> Tensor:
    """Compute the log-density that `denoiser` gives to `clean`.

    Args:
        clean: Euclidean points ``(B, ...)``.
        step_count: The number of Heun steps.
        probes: ``(N, B, ...)`` of unit variance, for Hutchinson's estimate of the divergence, at one backward pass
            per probe. By default the divergence is exact, at one backward pass per dimension.
        start: The time at which sampling starts, and so the ODE ends.

    Returns:
        ``(B,)``, in nats.
    """
    dim = clean[0].numel()
    if probes is None:
        probes = math.sqrt(dim) * torch.eye(dim).to(clean).view(dim, 1, *clean.shape[1:]).expand(-1, *clean.shape)

    def denoise_with_divergence(augmented: Tensor, level: NoiseLevel, _next_level: NoiseLevel) -> Estimate:
        # An extra channel holds each estimate's divergence, so the usual step integrates the change in volume.
        with torch.enable_grad():
            x = augmented[:, :-1].reshape(clean.shape).detach().requires_grad_()
            estimate = denoiser(x, level, level)
            gradients = [torch.autograd.grad(estimate.clean, x, probe, retain_graph=True)[0] for probe in probes]
        clean_divergence = (torch.stack(gradients) * probes).flatten(2).sum(2).mean(0)
        noise_divergence = (dim - level.alpha * clean_divergence) / level.sigma
        return Estimate(
            _append_channel(estimate.clean, clean_divergence), _append_channel(estimate.noise, noise_divergence)
        )

    levels = process.get_levels(build_karras_grid(process, step_count + 1, start)[:-1].flip(0))
    alpha = levels[0].alpha
    with torch.no_grad():
        initial = _append_channel(alpha * clean, clean.new_full((len(clean),), dim * math.log(alpha)))
        final = Solver(Euclidean(dim + 1), Heun(), levels).sample(denoise_with_divergence, initial, start=initial)
    prior = torch.distributions.Normal(0.0, levels[-1].scale)
    return prior.log_prob(final[:, :-1]).sum(1) + final[:, -1]


def _append_channel(points: Tensor, channel: Tensor) -> Tensor:
    return torch.cat([points.flatten(1), channel[:, None]], 1)
