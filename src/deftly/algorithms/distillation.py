"""Algorithms that train a one-step student."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from deftly.diffusion.config import SamplingConfig
from deftly.diffusion.distillation_losses import (
    compute_consistency_loss,
    compute_direct_loss,
    compute_progressive_loss,
    compute_pseudo_huber,
)
from deftly.diffusion.solver_factory import build_solver
from deftly.diffusion.types import Context
from deftly.policies.diffusion import DiffusionPolicy
from deftly.randomness import sample_normal
from deftly.training.interfaces import Algorithm, Batch, LossOutput, sum_losses

CONSISTENCY_STEPS = 8
FAST_FLOW_SAMPLING = SamplingConfig("euler", 4)
ACCURATE_FLOW_SAMPLING = SamplingConfig("dpm++", 8)
"""Four Euler steps lose a sixth of a mode of frequency 0.3, even with the exact denoiser."""


class Distillation(Algorithm[DiffusionPolicy]):
    """Distills one diffusion model along its own ODE. The student starts from the teacher's weights."""

    def __init__(self, student: DiffusionPolicy, teacher: DiffusionPolicy) -> None:
        super().__init__(student)
        self.teacher = teacher
        self.method = student.config.diffusion.distilled
        self.solver = teacher.solver
        student.load_state_dict(teacher.state_dict())
        student.observation_encoder.requires_grad_(False)  # so that teacher and student can share its features
        step_count = len(self.solver.levels) - 1
        if self.method != "direct":
            # Both follow Euler steps: on a grid that halves evenly, or on one fine enough to be near the true path.
            self.stage_count = max(math.ceil(math.log2(step_count)), 1)
            step_count = 2**self.stage_count if self.method == "progressive" else max(step_count, CONSISTENCY_STEPS)
            euler = SamplingConfig("euler", step_count, noise_scale=self.solver.noise_scale)
            self.solver = build_solver(teacher.config.diffusion, euler, self.solver.space)
        # One stage's student is the next one's teacher. It is checkpointed, as part of this module.
        self.stage_teacher = copy.deepcopy(student).requires_grad_(False) if self.method == "progressive" else None

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        targets, features = self.policy.prepare_batch(batch, generator)
        solver = self.solver
        teacher = self.teacher
        guidance = teacher.config.sampling.guidance
        if self.stage_teacher is not None and (stage := self.step * self.stage_count // self.step_count):
            if stage > (self.step - 1) * self.stage_count // self.step_count:
                self.stage_teacher.load_state_dict(self.policy.state_dict())
            solver = replace(solver, levels=solver.levels[:: 2**stage])
            teacher = self.stage_teacher
            guidance = 1.0
        teacher_denoiser, context = teacher.build_denoiser(features, guidance)
        gaussian_noise = solver.get_initial_noise(sample_normal(generator, *targets.shape).to(targets))
        noise = teacher.diffusion.sample_source(context, gaussian_noise)
        denoisers = (self.policy.build_denoiser(features)[0], teacher_denoiser)
        if self.method == "direct":
            return compute_direct_loss(*denoisers, solver, solver.levels[0].scale * noise).mean()
        compute_loss = compute_progressive_loss if self.method == "progressive" else compute_consistency_loss
        return compute_loss(*denoisers, solver, targets, noise, generator).mean()


class FlowTeacher(nn.Module):
    """A multi-step flow that is trained beside a one-step `student`, and whose samples the student learns to match."""

    def __init__(self, student: DiffusionPolicy, sampling: SamplingConfig = FAST_FLOW_SAMPLING) -> None:
        super().__init__()
        self.diffusion = copy.deepcopy(student.diffusion)
        self.context_encoder = copy.deepcopy(student.context_encoder)
        undistilled = replace(student.config.diffusion, distilled=None)
        self.solver = build_solver(undistilled, sampling, self.diffusion.space)

    def encode_context(self, features: Tensor) -> Context:
        return Context(self.context_encoder(features))

    @torch.no_grad()
    def sample(self, context: Context, noise: Tensor) -> Tensor:
        """Return a chunk for each of the first ``len(noise)`` rows of `context`."""
        return self.solver.sample(self.diffusion.build_denoiser(Context(context.vector[: len(noise)])), noise)


class SampleDistillation(Algorithm[DiffusionPolicy]):
    """Distills any policy from its samples alone: a flow imitates them, and the student maps its noise to its output.

    The teacher's own noise is of no use: a best-of-N policy or a hierarchy has more of it than the student.
    """

    def __init__(self, student: DiffusionPolicy) -> None:
        super().__init__(student)
        self.flow_teacher = FlowTeacher(student, ACCURATE_FLOW_SAMPLING)

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> LossOutput:
        student = self.policy
        targets, features = student.prepare_batch(batch, generator)
        context = self.flow_teacher.encode_context(features)
        flow_loss = self.flow_teacher.diffusion.compute_loss(targets, context, generator).mean()
        count = math.ceil(len(targets) / 2)
        noise = sample_normal(generator, count, *targets.shape[1:]).to(targets)
        chunk = student.solver.sample(student.build_denoiser(features[:count].detach())[0], noise)
        error = chunk - self.flow_teacher.sample(context, noise)
        return sum_losses(flow_loss=flow_loss, student_loss=compute_pseudo_huber(error).mean())
