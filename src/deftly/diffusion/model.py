"""A backbone and a process: a model that can be trained, and that yields a denoiser."""

from functools import cached_property

import torch
from torch import Tensor, nn

from deftly.constants import get_constant
from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.diffusion.guides import apply_classifier_free_guidance
from deftly.diffusion.losses import MAX_SHORTCUTS, DiffusionBatch, Loss
from deftly.diffusion.parameterizations import Parameterization
from deftly.diffusion.schedules import build_process
from deftly.diffusion.solver_factory import build_solver
from deftly.diffusion.sources import MixtureSource
from deftly.diffusion.types import Conditioning, Denoiser, Estimate, NoiseLevel, get_context_vector, map_context
from deftly.errors import require
from deftly.geometry.spaces import Euclidean as Euclidean
from deftly.geometry.spaces import Space
from deftly.randomness import sample_normal, sample_uniform
from deftly.registry import create_component

SOURCE_LOSS_WEIGHT = 0.01


def get_output_dim(space: Space, config: DiffusionConfig) -> int:
    """Return the backbone's output channels: a tangent vector, twice as many with a learned variance."""
    return space.tangent_dim * (2 if config.process_spec.loss == "hybrid" else 1)


class DiffusionModel(nn.Module):
    """Models sequences ``(B, length, point_dim)`` of points of `space`, given a context.

    Args:
        backbone: Maps features ``(B, length, feature_dim)``, times ``(B or 1, 2)`` and the context to
            ``(B, length, output_dim)``. The two times are the current one and the length of the jump ahead.
        space: Such as ``Euclidean(2)``.
        config: The process and its loss.
        length: The number of points in a sequence.
        context_dim: The size of the context vector.
    """

    def __init__(
        self, backbone: nn.Module, space: Space, config: DiffusionConfig, length: int, context_dim: int
    ) -> None:
        super().__init__()
        require(space.is_flat or config.process == "flow", "On a curved space, use the process 'flow'.")
        self.backbone = backbone
        self.space = space
        self.config = config
        self.length = length
        self.process_spec = config.process_spec
        self.process = build_process(self.process_spec.schedule)
        self.parameterization = Parameterization(self.process, config.get_prediction())
        has_mixture = self.process_spec.source == "mixture"
        self.mixture = MixtureSource(context_dim, length, space.point_dim) if has_mixture else None

    @cached_property
    def loss_function(self) -> Loss:
        return create_component("loss", self.config.loss or self.process_spec.loss)

    def forward(self, x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel, context: Conditioning) -> Tensor:
        """Return the backbone's raw output for noisy points `x`."""
        features = self.space.encode_point(x)
        if self.space.is_flat:
            features = features / current_level.scale
        jump = current_level.t - next_level.t
        jump = jump * (self.process_spec.loss == "shortcut") * (jump > 0.99 / MAX_SHORTCUTS)
        if isinstance(current_level.t, Tensor):
            time = torch.stack([current_level.t, jump], -1).reshape(-1, 2)
        else:
            time = get_constant(((current_level.t, jump),), x)
        return self.backbone(features, time, context).to(x.dtype)

    def build_denoiser(
        self, context: Conditioning, guidance: float = 1.0, null_context: Conditioning | None = None
    ) -> Denoiser:
        """Return the denoiser for `context`. `guidance` extrapolates away from `null_context`, by default zeros."""

        def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
            output = self(x, current_level, next_level, context)
            variance_weight = None
            if self.process_spec.loss == "hybrid":
                output, logits = output.chunk(2, -1)
                variance_weight = logits.sigmoid()
            estimate = self.parameterization.compute_estimate(
                self.space.get_chart_coordinates(x), output, current_level
            )
            return estimate._replace(variance_weight=variance_weight)

        if guidance == 1:
            return denoise
        null_context = map_context(torch.zeros_like, context) if null_context is None else null_context
        return apply_classifier_free_guidance(denoise, self.build_denoiser(null_context), guidance)

    def sample_source(self, context: Conditioning, noise: Tensor) -> Tensor:
        """Turn Gaussian `noise` into a sample of the distribution that the model's paths start from."""
        if self.mixture is not None:
            return self.mixture(get_context_vector(context), noise)
        return 0 * noise if self.process_spec.source == "zero" else noise

    def sample(
        self,
        context: Conditioning,
        sampling: SamplingConfig = SamplingConfig(),  # noqa: B008
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return one sample ``(B, length, point_dim)`` for each row of `context`."""
        solver = build_solver(self.config, sampling, self.space)
        vector = get_context_vector(context)
        step_shape = (len(solver.levels),) if solver.is_stochastic else ()
        noise = torch.randn(*step_shape, len(vector), self.length, self.space.point_dim, generator=generator).to(vector)
        start = self.space.map_gaussian(
            solver.levels[0].scale * self.sample_source(context, solver.get_initial_noise(noise))
        )
        return solver.sample(self.build_denoiser(context, sampling.guidance), noise, start=start)

    def add_noise(self, batch: DiffusionBatch, times: Tensor | None = None) -> tuple[Tensor, NoiseLevel, Estimate]:
        """Return a noisy point per example, its noise level, and its true `Estimate`.

        Args:
            times: ``(B,)`` in (0, 1]. By default they are sampled from the training distribution of the process.
        """
        times = self.process.sample_training_times(len(batch.clean), batch.generator) if times is None else times
        level = self.process.get_level(times.to(batch.clean).view(-1, 1, 1))
        x, clean, noise = self.space.add_noise(batch.clean, batch.noise, level.alpha, level.sigma)
        return x, level, Estimate(clean, noise)

    def compute_error(self, batch: DiffusionBatch, times: Tensor | None = None) -> Tensor:
        """Return the backbone's output minus its target, ``(B, length, tangent_dim)``, after `add_noise`."""
        x, level, target = self.add_noise(batch, times)
        return self(x, level, level, batch.context) - self.parameterization.compute_output(target, level)

    def compute_loss(
        self,
        clean: Tensor,
        context: Conditioning,
        generator: torch.Generator,
        null_context: Conditioning | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """Return the loss ``(B, length)`` of the data points `clean`. Callers may weight it before averaging.

        Args:
            null_context: What condition dropout substitutes. Default: zeros.
            noise: Samples of the prior that the caller has paired with `clean`.
        """
        noise = self.space.map_gaussian(sample_normal(generator, *clean.shape).to(clean)) if noise is None else noise
        source_loss: Tensor | float = 0.0
        if self.mixture is not None:
            noise, source_loss = self.mixture.sample_coupling(get_context_vector(context), clean, noise, generator)
        else:
            noise = self.sample_source(context, noise)
        if self.config.condition_dropout:
            is_kept = (sample_uniform(generator, len(clean), 1) >= self.config.condition_dropout).to(clean.device)
            context = map_context(
                lambda part, null: torch.where(is_kept.view(-1, *[1] * (part.ndim - 1)), part, null),
                context,
                map_context(torch.zeros_like, context) if null_context is None else null_context,
            )
        loss = self.loss_function.compute_loss(self, DiffusionBatch(clean, noise, context, generator))
        return loss + SOURCE_LOSS_WEIGHT * source_loss
