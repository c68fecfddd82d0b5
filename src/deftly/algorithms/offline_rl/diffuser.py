"""Trains Diffuser (Janner et al. 2022): a diffusion model of plans, and a value model of noisy plans."""

import torch
from torch import Tensor, nn

from deftly.algorithms.offline_rl.q_learning import sample_chunk_noise
from deftly.algorithms.offline_rl.transitions import RETURNS
from deftly.policies.best_of_n import BestOfNPolicy
from deftly.policies.diffuser import DiffuserPolicy
from deftly.randomness import sample_uniform
from deftly.training.interfaces import Algorithm, Batch, LossOutput, sum_losses


class Diffuser(Algorithm[BestOfNPolicy]):
    is_replayable = True

    @property
    def planner(self) -> DiffuserPolicy:
        assert isinstance(self.policy.base, DiffuserPolicy)
        return self.policy.base

    def prepare_plans(self, batch: Batch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the demonstrated plans, and their features."""
        chunks, features = self.planner.prepare_batch(batch, generator)
        return torch.cat([chunks, self.planner.encode_future_states(batch)], -1), features

    def compute_value_loss(
        self, plans: Tensor, features: Tensor, returns: Tensor, generator: torch.Generator
    ) -> Tensor:
        # The time is squared, so that most examples are nearly clean, as the plans that are ranked will be.
        level = self.planner.diffusion.process.get_level(sample_uniform(generator, len(plans), 1, 1).to(plans) ** 2)
        noisy_plans = level.alpha * plans + level.sigma * sample_chunk_noise(self.planner, features, generator)
        return nn.functional.smooth_l1_loss(self.planner.value_model(features, noisy_plans, level)[0], returns)

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> LossOutput:
        plans, features = self.prepare_plans(batch, generator)
        return sum_losses(
            imitation_loss=self.planner.compute_denoising_loss(plans, features, generator),
            value_loss=self.compute_value_loss(plans, features, batch[RETURNS], generator),
        )
