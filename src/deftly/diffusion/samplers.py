"""Samplers. Each describes one step as a mean and a standard deviation; only the solver adds noise."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from deftly.diffusion.types import Denoiser, NoiseLevel
from deftly.geometry.spaces import Space


class Step(NamedTuple):
    """A Gaussian over the next iterate, in the tangent space at `mean`."""

    mean: Tensor
    std: Tensor | float | None = None
    """None for a deterministic step."""
    memory: Any = None
    """Passed to the next step, for multistep samplers."""

    def log_prob(self, space: Space, x: Tensor) -> Tensor:
        """Return the log-density ``(B,)`` of `x` as the next iterate."""
        if self.std is None:
            raise ValueError("A deterministic step has no density. Use DDIM(eta=1, min_std=...).")
        error = space.compute_tangent(x, self.mean)
        std = torch.as_tensor(self.std).to(error)
        return torch.distributions.Normal(0.0, std).log_prob(error).flatten(1).sum(1)


class Sampler(Protocol):
    def step(
        self,
        denoiser: Denoiser,
        space: Space,
        x: Tensor,
        current_level: NoiseLevel,
        next_level: NoiseLevel,
        memory: Any = None,
    ) -> Step:
        """Return the distribution of the iterate at `next_level`.

        Args:
            x: The iterate ``(B, ..., point_dim)`` at `current_level`.
            memory: The previous step's `Step.memory`. None in the first step.
        """


def compute_sensitivity(current_level: NoiseLevel, next_level: NoiseLevel) -> Any:
    """Return the derivative of an Euler step's result with respect to its clean estimate, at constant `x`."""
    return next_level.alpha - current_level.alpha * next_level.sigma / current_level.sigma


def compute_posterior_sensitivity(current_level: NoiseLevel, next_level: NoiseLevel) -> Any:
    """`compute_sensitivity`, for the mean of an ancestral step."""
    ratio = current_level.alpha * next_level.sigma / (next_level.alpha * current_level.sigma)
    return next_level.alpha * (1 - ratio**2)


def compute_posterior_variance(
    current_level: NoiseLevel, next_level: NoiseLevel, variance_weight: Tensor | None = None
) -> Any:
    """Return the variance of a reverse step, given the clean point.

    A learned `variance_weight` interpolates its logarithm towards that for data of unit variance.
    """
    sensitivity = compute_posterior_sensitivity(current_level, next_level)
    min_variance = next_level.sigma**2 * sensitivity / next_level.alpha
    if variance_weight is None:
        return min_variance
    max_variance = min_variance + (sensitivity * current_level.sigma / current_level.scale) ** 2
    return min_variance * (max_variance / min_variance) ** variance_weight


@dataclass(frozen=True)
class DDIM:
    """DDIM (Song et al. 2021). With ``eta = 0`` it is Euler's method; with 1, ancestral DDPM."""

    eta: float = 0.0
    min_std: float = 0.0
    """A lower bound on every step's noise, the last included, so that each has a finite log-probability."""

    def step(
        self,
        denoiser: Denoiser,
        space: Space,
        x: Tensor,
        current_level: NoiseLevel,
        next_level: NoiseLevel,
        memory: Any = None,
    ) -> Step:
        estimate = denoiser(x, current_level, next_level)
        added_variance = self.eta**2 * compute_posterior_variance(current_level, next_level)
        mean_level = next_level._replace(sigma=max(next_level.sigma**2 - added_variance, 0) ** 0.5)
        mean = space.apply_tangent(x, estimate.compute_displacement(current_level, mean_level))
        if added_variance and self.eta == 1 and estimate.variance_weight is not None:
            variance = compute_posterior_variance(current_level, next_level, estimate.variance_weight)
            return Step(mean, variance.sqrt().clamp(min=self.min_std))
        return Step(mean, max(added_variance**0.5, self.min_std) or None)


class DPMSolver:
    """DPM-Solver++(2M) (Lu et al. 2022): second order with one evaluation per step, by reusing the previous one."""

    def step(
        self,
        denoiser: Denoiser,
        space: Space,
        x: Tensor,
        current_level: NoiseLevel,
        next_level: NoiseLevel,
        memory: Any = None,
    ) -> Step:
        estimate = denoiser(x, current_level, next_level)
        mean = x + estimate.compute_displacement(current_level, next_level)
        if not (current_level.alpha and next_level.sigma):  # the log signal-to-noise ratio is infinite at either end
            return Step(mean)
        step_size = math.log(next_level.alpha * current_level.sigma / (next_level.sigma * current_level.alpha))
        if memory is not None:
            previous_clean, previous_step_size = memory
            gain = compute_sensitivity(current_level, next_level) * step_size / (2 * previous_step_size)
            mean = mean + gain * (estimate.clean - previous_clean)
        return Step(mean, memory=(estimate.clean, step_size))


class Heun:
    """Averages the Euler displacements at both ends of a step. The last step, to ``sigma = 0``, is an Euler step."""

    def step(
        self,
        denoiser: Denoiser,
        space: Space,
        x: Tensor,
        current_level: NoiseLevel,
        next_level: NoiseLevel,
        memory: Any = None,
    ) -> Step:
        displacement = denoiser(x, current_level, next_level).compute_displacement(current_level, next_level)
        euler_result = space.apply_tangent(x, displacement)
        if not next_level.sigma:
            return Step(euler_result)
        end_estimate = denoiser(euler_result, next_level, next_level)
        correction = (end_estimate.compute_displacement(current_level, next_level) - displacement) / 2
        return Step(space.apply_tangent(x, displacement + correction))


class Langevin:
    """Annealed Langevin dynamics (Song and Ermon 2019): one step per noise scale, then a final denoising step."""

    def step(
        self,
        denoiser: Denoiser,
        space: Space,
        x: Tensor,
        current_level: NoiseLevel,
        next_level: NoiseLevel,
        memory: Any = None,
    ) -> Step:
        estimate = denoiser(x, current_level, next_level)
        if not next_level.sigma:
            return Step(space.apply_tangent(x, estimate.compute_displacement(current_level, next_level)))
        # The step size is rate·sigma². It grows with the relative decrease of sigma, so that the iterate tracks it.
        sigma = current_level.sigma
        rate = min(max(0.1, 2 * (1 - next_level.sigma / sigma)), 1.0)
        return Step(space.apply_tangent(x, -rate * sigma * estimate.noise), sigma * math.sqrt(2 * rate))


class Consistency:
    """For consistency students (Song et al. 2023): estimate the clean point, then add new noise of the next level."""

    def step(
        self,
        denoiser: Denoiser,
        space: Space,
        x: Tensor,
        current_level: NoiseLevel,
        next_level: NoiseLevel,
        memory: Any = None,
    ) -> Step:
        return Step(next_level.alpha * denoiser(x, current_level, next_level).clean, next_level.sigma or None)
