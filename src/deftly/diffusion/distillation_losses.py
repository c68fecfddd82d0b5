"""Losses that train a student to generate a sample in one step. Each returns ``(B,)``."""

from dataclasses import replace

import torch
from torch import Tensor

from deftly.diffusion.samplers import compute_sensitivity
from deftly.diffusion.solver import Solver
from deftly.diffusion.types import Denoiser, NoiseLevel
from deftly.randomness import sample_integers


def compute_pseudo_huber(error: Tensor) -> Tensor:
    """Return the pseudo-Huber loss (Song and Dhariwal 2024). A squared error would average two modes."""
    return (error.flatten(1).square().mean(1) + 0.01**2).sqrt()


def compute_direct_loss(student: Denoiser, teacher: Denoiser, solver: Solver, x: Tensor) -> Tensor:
    """Compare one student step from `x` with the teacher's solution over all of `solver.levels`.

    Over two steps this is progressive distillation (Salimans and Ho 2022). Over the whole grid it
    is direct distillation (Luhman and Luhman 2021).
    """
    first_level = solver.levels[0]
    last_level = solver.levels[-1]
    with torch.no_grad():
        target = solver.sample(teacher, x, start=x)
    prediction = x + student(x, first_level, last_level).compute_displacement(first_level, last_level)
    return compute_pseudo_huber((prediction - target) / compute_sensitivity(first_level, last_level))


def compute_progressive_loss(
    student: Denoiser, teacher: Denoiser, solver: Solver, clean: Tensor, noise: Tensor, generator: torch.Generator
) -> Tensor:
    """Compare one student step with two steps of `solver`, from a random even index of its grid."""
    index = 2 * int(torch.randint(len(solver.levels) // 2, (), generator=generator))
    two_step_solver = replace(solver, levels=solver.levels[index : index + 3])
    level = solver.levels[index]
    return compute_direct_loss(student, teacher, two_step_solver, level.alpha * clean + level.sigma * noise)


def compute_consistency_loss(
    student: Denoiser, teacher: Denoiser, solver: Solver, clean: Tensor, noise: Tensor, generator: torch.Generator
) -> Tensor:
    """Compare the student's clean estimates at adjacent points of one teacher trajectory (Song et al. 2023)."""
    table = clean.new_tensor(solver.levels)
    indices = sample_integers(generator, len(table) - 1, len(clean))
    current_level, next_level = (NoiseLevel(*table[rows].T[..., None, None]) for rows in (indices, indices + 1))
    x = current_level.alpha * clean + current_level.sigma * noise
    with torch.no_grad():
        next_x = x + teacher(x, current_level, next_level).compute_displacement(current_level, next_level)
        target = torch.where(next_level.sigma > 0, student(next_x, next_level, next_level).clean, next_x)
    return compute_pseudo_huber(student(x, current_level, current_level).clean - target)
