"""The sampling loop in Euclidean space and on SO(3): its log-probabilities, gradients and ONNX export."""

import math
from dataclasses import replace

import pytest
import roma
import torch
from hypothesis import given
from hypothesis import strategies as st

from deftly.diffusion.config import PROCESSES
from deftly.diffusion.parameterizations import Parameterization
from deftly.diffusion.samplers import DDIM
from deftly.diffusion.schedules import build_process
from deftly.diffusion.types import Estimate
from deftly.errors import InputError
from deftly.geometry.spaces import SO3, Euclidean
from deftly.tracing.graph import trace_module
from deftly_runtime.graph import Graph
from toys import GaussianMixture, build_model_solver, build_small_model, optimize_model, sample_solver_noise

PREDICTIONS = sorted({(spec.schedule, prediction) for spec in PROCESSES.values() for prediction in spec.predictions})


@pytest.mark.parametrize(("schedule", "prediction"), PREDICTIONS)
@given(t=st.floats(0.01, 0.99), clean=st.floats(-3, 3), noise=st.floats(-3, 3))
def test_compute_estimate_inverts_compute_output(schedule, prediction, t, clean, noise):
    parameterization = Parameterization(build_process(schedule), prediction)
    level = parameterization.process.get_level(torch.tensor(t, dtype=torch.float64))
    output = parameterization.compute_output(Estimate(clean, noise), level)
    estimate = parameterization.compute_estimate(level.alpha * clean + level.sigma * noise, output, level)
    assert [float(estimate.clean), float(estimate.noise)] == pytest.approx([clean, noise], abs=1e-6)


def test_so3_prior_is_uniform():
    angles = roma.unitquat_to_rotvec(SO3().map_gaussian(torch.randn(20_000, 4))).norm(dim=-1)
    assert math.degrees(angles.mean()) == pytest.approx(126.5, abs=1.5)


@pytest.mark.slow
def test_so3_samples_are_unit_quaternions_with_the_mode_weights_of_the_data():
    model = build_small_model(SO3(), width=48)
    context = torch.zeros(1, 48)
    modes = roma.rotvec_to_unitquat(torch.tensor([[0.3, 0.0, 0.0], [0.0, 2.0, 1.5]]))

    def compute_loss(generator):
        return model.compute_loss(modes[(torch.rand(256, 1, generator=generator) < 0.3).long()], context, generator)

    optimize_model(model, compute_loss, 1000, 1e-2)
    solver = build_model_solver(model, sampler="euler", sampling_steps=30)
    with torch.no_grad():
        samples = solver.sample(model.build_denoiser(context), sample_solver_noise(solver, 1000, 1, 4))
    errors, mode_indices = roma.unitquat_geodesic_distance(samples, modes[None]).min(1)
    assert torch.allclose(samples.norm(dim=-1), torch.ones(1), atol=1e-5)
    assert (errors < 0.2).float().mean() > 0.95
    assert mode_indices.float().mean() == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize("angle", [0.0, 1e-6, math.pi - 1e-4])
def test_so3_gradients_are_finite_near_zero_and_pi(angle):
    tangent = torch.tensor([[angle, 0.0, 0.0]], requires_grad=True)
    identity = torch.tensor([[0.0, 0, 0, 1]])
    recovered = SO3().compute_tangent(SO3().apply_tangent(identity, tangent), identity)
    assert torch.allclose(recovered, tangent, atol=1e-4)
    assert torch.autograd.grad(recovered.sum(), tangent)[0].isfinite().all()


def test_curved_space_rejects_other_processes_and_stochastic_samplers():
    with pytest.raises(InputError, match="flow"):
        build_small_model(SO3(), "ddpm")
    with pytest.raises(InputError, match="deterministic"):
        build_model_solver(build_small_model(SO3()), sampler="ddpm")


@pytest.mark.parametrize("process", ["flow", "ddpm"])
def test_step_log_probability_matches_its_noise_and_recomputes_exactly(process):
    model = build_small_model(Euclidean(3), process)
    context = torch.ones(5, 16)
    solver = replace(build_model_solver(model, sampler="ddpm", sampling_steps=5), sampler=DDIM(eta=1, min_std=0.05))
    noise = sample_solver_noise(solver, 5, 1, 3)
    with torch.no_grad():
        transitions = list(solver.iterate_steps(model.build_denoiser(context), noise))
    assert len(transitions) == 5
    for transition, step_noise in zip(transitions, noise[1:], strict=True):
        expected = (-(step_noise**2) / 2 - math.log(transition.step.std * math.sqrt(2 * math.pi))).sum((1, 2))
        recorded = transition.step.log_prob(model.space, transition.result)
        recomputed = solver.log_prob(model.build_denoiser(context), transition)
        assert torch.allclose(recorded, expected, atol=1e-4)
        assert torch.equal((recomputed - recorded).exp(), torch.ones(5))
        assert torch.autograd.grad(recomputed.sum(), next(model.parameters()))[0].abs().sum() > 0


@pytest.mark.parametrize(("space", "sampler"), [(Euclidean(2), "euler"), (Euclidean(2), "ddpm"), (SO3(), "euler")])
def test_gradients_through_the_solver_match_finite_differences(space, sampler):
    model = build_small_model(space).double()
    solver = build_model_solver(model, sampler=sampler, sampling_steps=3)
    noise = sample_solver_noise(solver, 1, 1, space.point_dim, dtype=torch.float64)
    context = torch.linspace(-1, 1, 16, dtype=torch.float64)[None].requires_grad_()
    assert torch.autograd.gradcheck(lambda context: solver.sample(model.build_denoiser(context), noise), context)
    solver.sample(model.build_denoiser(context), noise)[..., 0].sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


class SamplingModule(torch.nn.Module):
    def __init__(self, model, solver):
        super().__init__()
        self.model = model
        self.solver = solver

    def forward(self, inputs):
        context, noise = inputs
        return self.solver.sample(self.model.build_denoiser(context), noise)


def test_stochastic_solver_exports_to_onnx_for_any_batch_size():
    model = build_small_model(Euclidean(2), "ddpm")
    solver = build_model_solver(model, sampler="ddpm", sampling_steps=3)
    module = SamplingModule(model, solver)
    examples = {"context": (torch.ones(2, 16), 0), "noise": (sample_solver_noise(solver, 2, 1, 2), 1)}
    graph = Graph(trace_module(module, examples, ["sample"]).SerializeToString())
    assert b"solver.py" not in graph.model  # stack traces are stripped
    for batch_size in (1, 7):
        context = torch.randn(batch_size, 16)
        noise = sample_solver_noise(solver, batch_size, 1, 2)
        actual = graph({"context": context.numpy(), "noise": noise.numpy()})
        assert actual == pytest.approx(module((context, noise)).detach().numpy(), abs=1e-5)


def test_constraint_applies_after_every_step_including_the_last():
    solver = build_model_solver(build_small_model(Euclidean(1)), sampling_steps=4)
    times = []

    def clip_to_negative(x, level):
        times.append(level.t)
        return x.clamp(max=0)

    assert solver.sample(GaussianMixture(), sample_solver_noise(solver, 100, 1, 1), clip_to_negative).max() <= 0
    assert times == [0.75, 0.5, 0.25, 0]
