"""Time grids: ``(step_count + 1,)`` float64 times that decrease from `start_time` to 0."""

import torch
from torch import Tensor

from deftly.diffusion.schedules import Process


def build_uniform_grid(step_count: int, start_time: float = 1.0) -> Tensor:
    return torch.linspace(start_time, 0, step_count + 1, dtype=torch.float64)


def build_karras_grid(process: Process, step_count: int, start_time: float = 1.0) -> Tensor:
    """Space the times uniformly in ``(sigma / alpha) ** (1 / 7)``, from at most 80 to 0.002 (Karras et al. 2022)."""
    alpha, sigma = process.compute_coefficients(torch.tensor([start_time, 1e-9], dtype=torch.float64))
    high, low = ((sigma / alpha).clamp(0.002, 80) ** (1 / 7)).tolist()
    times = process.find_times(torch.linspace(high, low, step_count + 1, dtype=torch.float64) ** 7)
    times[0] = start_time
    times[-1] = 0
    return times
