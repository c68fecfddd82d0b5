"""Builds a `Solver` from options."""

from dataclasses import replace

from deftly.diffusion.config import CURVED_SPACE_SAMPLERS, DiffusionConfig, SamplingConfig, resolve_sampling
from deftly.diffusion.grids import build_karras_grid, build_uniform_grid
from deftly.diffusion.parameterizations import Parameterization
from deftly.diffusion.schedules import build_process
from deftly.diffusion.solver import Solver
from deftly.errors import require
from deftly.geometry.spaces import Space


def build_solver(diffusion: DiffusionConfig, sampling: SamplingConfig, space: Space) -> Solver:
    """Return the solver that `sampling` describes, for a model that was trained with `diffusion` on `space`.

    Raises:
        InputError: If the sampler or the grid is not valid for the process or the space.
    """
    if not space.is_flat and sampling.sampler is None:
        sampling = replace(sampling, sampler=CURVED_SPACE_SAMPLERS[0])
    plan = resolve_sampling(sampling, diffusion)
    require(
        space.is_flat or plan.sampler in CURVED_SPACE_SAMPLERS,
        f"On a curved space, use a deterministic sampler: {', '.join(CURVED_SPACE_SAMPLERS)}.",
    )
    process = build_process(diffusion.process_spec.schedule)
    start = Parameterization(process, diffusion.get_prediction()).get_start_time()
    if plan.grid == "uniform":
        times = build_uniform_grid(plan.steps, start)
    else:
        times = build_karras_grid(process, plan.steps, start)
    sampler = plan.sampler_config.build_sampler()
    return Solver(space, sampler, process.get_levels(times), plan.is_stochastic, plan.noise_scale)
