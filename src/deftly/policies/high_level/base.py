"""What every high level shares: a diffusion model of one vector."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from deftly.diffusion.model import DiffusionModel, get_output_dim
from deftly.diffusion.solver import Solver
from deftly.diffusion.types import Constraint
from deftly.features.windows import DemonstrationWindows
from deftly.geometry.spaces import Euclidean
from deftly.models.backbones.mlp import ResidualMLP
from deftly.models.layers import build_mlp
from deftly.policies.base import Observation
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.wrapper_configs import HierarchicalConfig
from deftly.randomness import sample_normal, sample_uniform
from deftly.training.interfaces import Batch, LossOutput

SUBGOAL_GAIN = 4.0
SUBGOAL_NOISE_STD = 0.05
"""In standard deviations. Training perturbs subgoals, since proposed ones are not exact."""


class ProposalModel(nn.Module):
    """Models proposals ``(B, size)``, given inputs ``(B, input_dim)``."""

    def __init__(self, config: HierarchicalConfig, input_dim: int, width: int, depth: int) -> None:
        super().__init__()
        diffusion = config.base.diffusion
        space = Euclidean(config.high_level.size)
        self.context_encoder = build_mlp(input_dim, 2 * width, width)
        backbone = ResidualMLP(1, space.point_dim, get_output_dim(space, diffusion), width, depth)
        self.diffusion = DiffusionModel(backbone, space, diffusion, 1, width)

    def compute_loss(
        self, proposals: Tensor, inputs: Tensor, generator: torch.Generator, noise_samples: int = 1
    ) -> Tensor:
        clean = proposals[:, None].repeat(noise_samples, 1, 1)
        return self.diffusion.compute_loss(
            clean, self.context_encoder(inputs).repeat(noise_samples, 1), generator
        ).mean()

    def sample(self, solver: Solver, inputs: Tensor, noise: Tensor, constraint: Constraint | None = None) -> Tensor:
        """`noise` is ``(B, size)``."""
        denoiser = self.diffusion.build_denoiser(self.context_encoder(inputs))
        return replace(solver, space=self.diffusion.space).sample(denoiser, noise[:, None], constraint)[:, 0]


class HighLevel(nn.Module):
    """Proposes what should happen next. It borrows the encoders of the low level, which each method is given."""

    proposal_model: ProposalModel
    conditioning_dim: int
    """The number of features that the low level is conditioned on."""

    def __init__(self, config: HierarchicalConfig, low_level: DiffusionPolicy) -> None:
        super().__init__()
        self.spec = config.high_level

    def fit_statistics(self, low_level: DiffusionPolicy, dataset: DemonstrationWindows) -> None:
        raise NotImplementedError

    def compute_loss(self, low_level: DiffusionPolicy, batch: Batch, generator: torch.Generator) -> LossOutput:
        """Return the loss of both levels, for a batch that has this high level's labels."""
        raise NotImplementedError

    def sample_conditioning(self, low_level: DiffusionPolicy, observation: Observation, noise: Tensor) -> Tensor:
        """Make a proposal from `noise` ``(B, size)``, and return the low level's ``(B, conditioning_dim)``."""
        raise NotImplementedError


def compute_subgoal_features(delta: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Return a normalized change ``(B, D)`` and a saturating amplification of it: ``(B, 2D)``."""
    if generator is not None:
        std = 2 * SUBGOAL_NOISE_STD * sample_uniform(generator, len(delta), 1)
        delta = delta + (std * sample_normal(generator, *delta.shape)).to(delta)
    return torch.cat([delta, torch.tanh(SUBGOAL_GAIN * delta)], 1)
