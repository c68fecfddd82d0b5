"""Samplers, grids, guidance and likelihoods, compared with exact denoisers and with diffusers."""

import math
from dataclasses import replace

import diffusers
import pytest
import torch

from deftly.diffusion import guides
from deftly.diffusion.config import PROCESSES, DiffusionConfig, ModelConfig, SamplingConfig
from deftly.diffusion.likelihood import compute_log_likelihood
from deftly.diffusion.parameterizations import Parameterization
from deftly.diffusion.schedules import build_process
from deftly.diffusion.solver_factory import build_solver
from deftly.diffusion.types import Estimate
from deftly.errors import InputError
from deftly.geometry.spaces import Euclidean
from toys import GaussianMixture, sample_solver_noise

# Regression has no distribution to recover: `test_diffusion_losses` shows that it predicts the mean.
PAIRS = [(name, sampler) for name, spec in PROCESSES.items() if name != "regression" for sampler in spec.samplers]


def build_scalar_solver(process="flow", **options):
    return build_solver(DiffusionConfig(process), SamplingConfig(**options), Euclidean(1))


@torch.no_grad()
def sample_points(solver, denoiser):
    return solver.sample(denoiser, sample_solver_noise(solver, 6000, 1, 1, dtype=torch.float64))


@pytest.fixture(scope="module")
def distance_cache():
    """Many pairs build equal solvers, such as those of flow and flow2, which need to run only once."""
    return {}


@pytest.mark.parametrize(("process", "sampler"), PAIRS)
def test_every_valid_pair_recovers_a_mixture_from_its_exact_denoiser(process, sampler, distance_cache):
    step_count = {"langevin": 1000, "heun": 40, "dpm++": 80}.get(sampler, 200)
    solver = build_scalar_solver(process, sampler=sampler, sampling_steps=step_count)
    key = (type(solver.sampler), *vars(solver.sampler).values(), solver.levels, solver.is_stochastic)
    if key not in distance_cache:
        distance_cache[key] = GaussianMixture().compute_distance(sample_points(solver, GaussianMixture()))
    assert distance_cache[key] < 0.03


@pytest.mark.parametrize("process", ["flow", "ddpm", "ddpm-linear", "smld", "edm"])
@pytest.mark.parametrize(("sampler", "order"), [("euler", 1), ("ddim", 1), ("heun", 2), ("dpm++", 2)])
def test_convergence_order(process, sampler, order):
    # For Gaussian data, the exact solution preserves each point's z-score.
    mean = 0.5
    std = 0.4
    z_scores = torch.linspace(-2, 2, 9, dtype=torch.float64).view(-1, 1, 1)

    def compute_exact_solution(level):
        return level.alpha * mean + math.hypot(level.alpha * std, level.sigma) * z_scores

    def compute_error(step_count):
        times = torch.linspace(0.9, 0.1, step_count + 1, dtype=torch.float64)
        levels = build_process(PROCESSES[process].schedule).get_levels(times)
        solver = replace(build_scalar_solver(process, sampler=sampler), levels=levels)
        result = solver.sample(GaussianMixture([1.0], [mean], [std]), z_scores, start=compute_exact_solution(levels[0]))
        return (result - compute_exact_solution(levels[-1])).abs().max()

    assert math.log2(compute_error(200) / compute_error(400)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize(("process", "beta_schedule"), [("ddpm", "squaredcos_cap_v2"), ("ddpm-linear", "linear")])
@pytest.mark.parametrize(("sampler", "eta"), [("ddpm", 0), ("ddim", 0), ("ddim", 0.5), ("dpm++", 0)])
@pytest.mark.parametrize("prediction", ["velocity", "clean"])
def test_samplers_match_diffusers(process, beta_schedule, sampler, eta, prediction):
    parameterization = Parameterization(build_process(PROCESSES[process].schedule), prediction)
    prediction_type = {"velocity": "v_prediction", "clean": "sample"}[prediction]
    options = {"beta_schedule": beta_schedule, "prediction_type": prediction_type, "timestep_spacing": "trailing"}
    if sampler == "dpm++":
        scheduler = diffusers.DPMSolverMultistepScheduler(**options, lower_order_final=False)
    else:
        scheduler_class = {"ddpm": diffusers.DDPMScheduler, "ddim": diffusers.DDIMScheduler}[sampler]
        scheduler = scheduler_class(**options, clip_sample=False)
    scheduler.set_timesteps(10)

    def compute_output(x, t):
        return 0.5 * torch.sin(x + 3 * t)

    def denoise(x, level, _next_level):
        return parameterization.compute_estimate(x, compute_output(x, level.t), level)

    solver = build_scalar_solver(process, sampler=sampler, sampling_steps=10, eta=eta)
    generator = torch.Generator().manual_seed(0)
    noise = torch.stack([torch.randn(50, 1, 1, generator=generator) for _ in range(11)])
    actual = solver.sample(denoise, noise if solver.is_stochastic else noise[0])

    expected = torch.randn(50, 1, 1, generator=generator.manual_seed(0))
    step_options = {"eta": eta} if sampler == "ddim" else {}
    for timestep in scheduler.timesteps:
        output = compute_output(expected, (timestep + 1) / 1000)
        expected = scheduler.step(output, timestep, expected, generator=generator, **step_options).prev_sample
    assert (actual - expected).abs().max() < 1e-5


def test_karras_grid_matches_the_paper():
    sigmas = [level.sigma for level in build_scalar_solver("edm", sampling_steps=5).levels]
    expected = [(80 ** (1 / 7) + index / 5 * (0.002 ** (1 / 7) - 80 ** (1 / 7))) ** 7 for index in range(5)]
    assert sigmas == pytest.approx([*expected, 0], rel=1e-6)


@pytest.mark.parametrize(
    ("diffusion_options", "sampling_options", "message"),
    [
        ({}, {"sampler": "langevin"}, r"'langevin' is not valid with the process 'flow'. Choose from: dpm\+\+, euler"),
        ({"process": "shortcut"}, {"sampler": "heun"}, r"Choose from: euler\."),
        ({"process": "bridge"}, {"sampler": "ddpm"}, r"Choose from: euler, heun\."),
        ({"process": "flow", "prediction": "noise"}, {}, "Choose from: velocity, clean"),
        ({"process": "unknown"}, {}, "Choose from: flow"),
        ({"process": "regression"}, {"sampling_steps": 4}, "must be 1"),
        ({"distilled": "direct"}, {"sampling_steps": 4}, "direct student"),
        ({"loss": "shortcut"}, {}, "'shortcut' is not valid with the process 'flow'"),
        ({}, {"grid": "random"}, r"Choose from: uniform, karras\."),
        ({}, {"eta": 0.5}, "'ddim'"),
        ({}, {"guidance": 2}, "condition-dropout"),
    ],
)
def test_invalid_combination_raises_with_the_valid_choices(diffusion_options, sampling_options, message):
    with pytest.raises(InputError, match=message):
        build_solver(ModelConfig(**diffusion_options), SamplingConfig(**sampling_options), Euclidean(1))


@pytest.mark.parametrize("schedule", ["flow", "cosine", "edm"])
def test_probability_flow_likelihood_matches_the_true_density(schedule):
    values = torch.tensor([-1.7, -1.4, 0.0, 0.6, 1.2], dtype=torch.float64)
    points = torch.stack([values, values.flip(0)], 1)[..., None]
    expected = (
        GaussianMixture().build_distribution().log_prob(points).sum((1, 2))
    )  # the two coordinates are independent
    # Hutchinson's estimate with a probe of ones is exact here, since the Jacobian is diagonal.
    for probes in (None, torch.ones(1, *points.shape, dtype=torch.float64)):
        actual = compute_log_likelihood(GaussianMixture(), build_process(schedule), points, 200, probes)
        assert actual == pytest.approx(expected, abs=0.05)


FINE_SOLVER = build_scalar_solver(sampler="euler", sampling_steps=200)


def test_classifier_guidance_samples_the_class_conditional_distribution():
    mixture = GaussianMixture()

    def compute_first_class_log_prob(x, level):
        components = torch.distributions.Normal(
            level.alpha * mixture.means, (level.alpha * mixture.stds).hypot(torch.tensor(level.sigma))
        )
        return (mixture.weights.log() + components.log_prob(x)).log_softmax(-1)[:, 0, 0]

    denoiser = guides.apply_classifier_guidance(mixture, compute_first_class_log_prob)
    assert GaussianMixture([1.0], [-1.5], [0.2]).compute_distance(sample_points(FINE_SOLVER, denoiser)) < 0.03


def test_linear_cost_shifts_the_mean_of_a_gaussian():
    denoiser = guides.apply_cost_guidance(
        GaussianMixture([1.0], [0.0], [0.5]), lambda clean: clean.sum((1, 2)), scale=2
    )
    assert GaussianMixture([1.0], [-2 * 0.5**2], [0.5]).compute_distance(sample_points(FINE_SOLVER, denoiser)) < 0.03


def test_composition_samples_the_weighted_product_of_two_gaussians():
    denoiser = guides.compose_denoisers(
        [GaussianMixture([1.0], [-1.0], [0.3]), GaussianMixture([1.0], [1.0], [0.3])], [0.25, 0.75]
    )
    assert GaussianMixture([1.0], [0.5], [0.3]).compute_distance(sample_points(FINE_SOLVER, denoiser)) < 0.03
    with pytest.raises(InputError, match="summing to 1"):
        guides.compose_denoisers([GaussianMixture(), GaussianMixture()], [1, 1])


def test_classifier_free_guidance_extrapolates_the_mode_weights():
    conditional = GaussianMixture(weights=(0.3, 0.7))
    unconditional = GaussianMixture(weights=(0.5, 0.5))
    denoisers = [guides.apply_classifier_free_guidance(conditional, unconditional, scale) for scale in (0, 1, 3)]
    fractions = [(sample_points(FINE_SOLVER, denoiser) > -0.5).double().mean() for denoiser in denoisers]
    assert fractions[:2] == pytest.approx([0.5, 0.7], abs=0.02)
    assert fractions[2] > 0.9


def test_inpainting_fixes_known_entries_and_conditions_the_others():
    def denoise(x, level, _next_level):  # two coordinates that are both -1 or both 1
        clean = torch.tanh(level.alpha * x.sum(1, keepdim=True) / level.sigma**2).expand_as(x)
        return Estimate(clean, (x - level.alpha * clean) / level.sigma)

    solver = build_scalar_solver(sampler="ddpm", sampling_steps=100)
    noise = sample_solver_noise(solver, 1000, 2, 1)
    mask = torch.tensor([[True], [False]])
    samples = solver.sample(denoise, noise, guides.build_inpainting_constraint(torch.ones(2, 1), mask, noise[0]))
    assert (samples[:, 0] == 1).all()
    assert (samples[:, 1] > 0).float().mean() > 0.85
