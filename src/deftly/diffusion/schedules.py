"""Noise schedules: paths from data (t = 0) to noise (t = 1)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from deftly.constants import get_constant
from deftly.diffusion.types import NoiseLevel
from deftly.randomness import sample_normal, sample_uniform


class Process(ABC):
    @abstractmethod
    def compute_coefficients(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``alpha(t)`` and ``sigma(t)``."""

    def compute_velocity_coefficients(self, level: NoiseLevel) -> tuple[Tensor | float, Tensor | float]:
        """Return ``(a, b)`` such that ``a·clean + b·noise`` is the velocity target, which has unit variance."""
        return -level.sigma / level.scale, level.alpha / level.scale

    def sample_training_times(self, count: int, generator: torch.Generator) -> Tensor:
        """Return ``(count,)`` times in (0, 1]."""
        return 1 - sample_uniform(generator, count)

    def get_level(self, t: Tensor) -> NoiseLevel:
        return NoiseLevel(t, *self.compute_coefficients(t))

    def find_times(self, ratios: Tensor) -> Tensor:
        """Return the times at which ``sigma / alpha`` equals `ratios`, by bisection."""
        t = torch.full_like(ratios, 0.5)
        for exponent in range(2, 50):
            alpha, sigma = self.compute_coefficients(t)
            t = t + torch.sign(ratios * alpha - sigma) / 2**exponent
        return t

    def get_levels(self, times: Tensor) -> tuple[NoiseLevel, ...]:
        """Return a level of Python floats for each of `times` ``(N,)``, as `Solver` takes them."""
        columns = (column.tolist() for column in self.get_level(times.double()))
        return tuple(NoiseLevel(*row) for row in zip(*columns, strict=True))


class Flow(Process):
    """Flow matching on straight paths (Lipman et al. 2023)."""

    def compute_coefficients(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return 1 - t, t

    def compute_velocity_coefficients(self, level: NoiseLevel) -> tuple[float, float]:
        return -1.0, 1.0


class VariancePreserving(Process):
    """DDPM (Ho et al. 2020), with ``alpha² + sigma² = 1``.

    ``log alpha²`` is interpolated between the steps of the table, so any time is valid, and
    ``t = (k + 1) / len(betas)`` is exactly the discrete step k.
    """

    def __init__(self, betas: Tensor) -> None:
        self.log_alpha_squared = torch.cat([betas.new_zeros(1), torch.log1p(-betas).cumsum(0)])
        self._table = tuple(self.log_alpha_squared.tolist())

    @classmethod
    def cosine(cls, step_count: int = 1000) -> "VariancePreserving":
        """Build the schedule of Nichol and Dhariwal (2021)."""
        t = torch.linspace(0, 1, step_count + 1, dtype=torch.float64)
        alpha_squared = torch.cos((t + 0.008) / 1.008 * torch.pi / 2) ** 2
        return cls((1 - alpha_squared[1:] / alpha_squared[:-1]).clamp(max=0.999))

    @classmethod
    def linear(cls, step_count: int = 1000) -> "VariancePreserving":
        """Build the schedule of Ho et al. (2020)."""
        return cls(torch.linspace(1e-4, 0.02, step_count, dtype=torch.float64))

    def compute_coefficients(self, t: Tensor) -> tuple[Tensor, Tensor]:
        table = get_constant(self._table, t)
        position = t * (len(table) - 1)
        index = position.long().clamp(max=len(table) - 2)
        log_alpha_squared = torch.lerp(table[index], table[index + 1], position - index)
        return torch.exp(log_alpha_squared / 2), torch.sqrt(-torch.expm1(log_alpha_squared))


class VarianceExploding(Process):
    """The geometric noise scales of score matching (Song and Ermon 2019). The defaults suit data of unit variance."""

    def __init__(self, min_sigma: float = 0.02, max_sigma: float = 10.0) -> None:
        self.min_sigma = min_sigma
        self.max_sigma = max_sigma

    def compute_coefficients(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(t), self.min_sigma * (self.max_sigma / self.min_sigma) ** t * (t > 0)


class EDM(VarianceExploding):
    """Karras et al. (2022). Their preconditioning is the velocity parameterization on this path.

    Their noise levels are for data of standard deviation 0.5, so the training noise levels are doubled here.
    """

    def __init__(self) -> None:
        super().__init__(0.002, 80.0)

    def sample_training_times(self, count: int, generator: torch.Generator) -> Tensor:
        log_sigma = math.log(2) - 1.2 + 1.2 * sample_normal(generator, count)
        return ((log_sigma - math.log(self.min_sigma)) / math.log(self.max_sigma / self.min_sigma)).clamp(1e-3, 1)


_SCHEDULES: dict[str, Callable[[], Process]] = {
    "flow": Flow,
    "cosine": VariancePreserving.cosine,
    "linear": VariancePreserving.linear,
    "smld": VarianceExploding,
    "edm": EDM,
}


def build_process(schedule: str) -> Process:
    return _SCHEDULES[schedule]()
