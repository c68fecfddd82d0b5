"""The sampling loop that every model uses.

It is differentiated through and traced for export, so it contains no ``no_grad``, ``detach``, in-place
write or branch on a tensor's value, and all its noise is an argument.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from deftly.diffusion.samplers import Sampler, Step
from deftly.diffusion.types import Constraint, Denoiser, NoiseLevel
from deftly.errors import require
from deftly.geometry.spaces import Space


class Transition(NamedTuple):
    """One iteration: from `x` at `current_level` to `result` at `next_level`, which is sampled from `step`."""

    x: Tensor
    current_level: NoiseLevel
    next_level: NoiseLevel
    step: Step
    result: Tensor


@dataclass(frozen=True)
class Solver:
    """A sampler on a time grid in a space: all that sampling needs besides a denoiser and noise."""

    space: Space
    sampler: Sampler
    levels: tuple[NoiseLevel, ...]
    """From noise to data."""
    is_stochastic: bool = False
    noise_scale: float = 1.0

    def get_initial_noise(self, noise: Tensor) -> Tensor:
        """Return the part of `noise` that gives the first iterate, multiplied by `noise_scale`."""
        return self.noise_scale * (noise[0] if self.is_stochastic else noise)

    def iterate_steps(
        self, denoiser: Denoiser, noise: Tensor, constraint: Constraint | None = None, start: Tensor | None = None
    ) -> Iterator[Transition]:
        """Yield the `Transition` of each denoising step.

        Args:
            noise: Standard normal: ``(B, ..., point_dim)``, or ``(len(levels), B, ..., point_dim)`` if `is_stochastic`.
            constraint: Applied to the result of every step, the last included.
            start: The first iterate ``(B, ..., point_dim)``. By default it is computed from `noise`.

        Raises:
            InputError: If the sampler adds noise and `is_stochastic` is False.
        """
        x = self.space.map_gaussian(self.levels[0].scale * self.get_initial_noise(noise)) if start is None else start
        memory = None
        for index, (current_level, next_level) in enumerate(pairwise(self.levels), start=1):
            step = self.sampler.step(denoiser, self.space, x, current_level, next_level, memory)
            result = step.mean
            if step.std is not None:
                require(self.is_stochastic, "This sampler adds noise, so its Solver needs is_stochastic=True.")
                result = self.space.apply_tangent(
                    result, self.noise_scale * step.std * noise[index, ..., : self.space.tangent_dim]
                )
            if constraint is not None:
                result = constraint(result, next_level)
            yield Transition(x, current_level, next_level, step, result)
            x = result
            memory = step.memory

    def sample(
        self, denoiser: Denoiser, noise: Tensor, constraint: Constraint | None = None, start: Tensor | None = None
    ) -> Tensor:
        """Return the last result ``(B, ..., point_dim)`` of `iterate_steps`, which takes the same arguments."""
        for transition in self.iterate_steps(denoiser, noise, constraint, start):
            result = transition.result
        return result

    def log_prob(self, denoiser: Denoiser, transition: Transition) -> Tensor:
        """Return the log-density ``(B,)`` of a recorded `transition` under `denoiser`, which may have been updated."""
        step = self.sampler.step(denoiser, self.space, transition.x, transition.current_level, transition.next_level)
        return step.log_prob(self.space, transition.result)
