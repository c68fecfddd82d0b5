"""Converts between a network's output and an `Estimate`. Every output is some ``a·clean + b·noise``."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deftly.diffusion.schedules import Process
from deftly.diffusion.types import Estimate, NoiseLevel


@dataclass(frozen=True)
class Parameterization:
    process: Process
    prediction: str
    """velocity, noise or clean."""

    def _compute_output_coefficients(self, level: NoiseLevel) -> tuple[Tensor | float, Tensor | float]:
        if self.prediction == "velocity":
            return self.process.compute_velocity_coefficients(level)
        return (1.0, 0.0) if self.prediction == "clean" else (0.0, 1.0)

    def get_start_time(self) -> float:
        """Return the first time of sampling. Noise prediction divides by `alpha`, which must not be near zero."""
        if self.prediction != "noise" or self.process.get_level(torch.ones(())).alpha > 0.1:
            return 1.0
        return float(self.process.find_times(torch.tensor(10.0, dtype=torch.float64)))

    def compute_output(self, estimate: Estimate, level: NoiseLevel) -> Tensor:
        """Return the output that represents `estimate`. For the true data and noise, it is the training target."""
        a, b = self._compute_output_coefficients(level)
        return a * estimate.clean + b * estimate.noise

    def compute_estimate(self, x: Tensor, output: Tensor, level: NoiseLevel) -> Estimate:
        """Solve ``x = alpha·clean + sigma·noise`` and ``output = a·clean + b·noise``."""
        a, b = self._compute_output_coefficients(level)
        determinant = level.alpha * b - level.sigma * a
        return Estimate(
            clean=(b / determinant) * x - (level.sigma / determinant) * output,
            noise=(level.alpha / determinant) * output - (a / determinant) * x,
        )
