"""Diffusion Q-learning (Wang et al. 2023).

The policy imitates, and the critic's gradient flows back into it through every sampling step. With a reconstruction
weight, its context must also reconstruct the state, as in SRDP (Ada et al. 2024).
"""

import math

import torch
from torch import nn

from deftly.algorithms.offline_rl.q_learning import QLearning, sample_chunk_noise
from deftly.algorithms.offline_rl.transitions import DISCOUNTS, REWARDS
from deftly.algorithms.value_losses import compute_bellman_loss
from deftly.models.layers import build_mlp
from deftly.policies.diffusion import DiffusionPolicy
from deftly.training.interfaces import Batch, LossOutput, sum_losses

SAMPLED_FRACTION = 0.25
"""The fraction of the batch that is sampled with gradients, which is the costly part."""
ASCENT_WEIGHT = 0.06


class DQL(QLearning):
    def __init__(self, policy: DiffusionPolicy, value_weight: float, reconstruction_weight: float) -> None:
        super().__init__(policy)
        self.value_weight = value_weight
        self.reconstruction_weight = reconstruction_weight
        self.state_decoder = (
            build_mlp(policy.width, policy.width, policy.feature_dim) if reconstruction_weight else None
        )

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> LossOutput:
        policy = self.policy
        targets, features = policy.prepare_batch(batch, generator)
        values = self.compute_data_values(features, targets)
        next_values = self.compute_next_values(batch, generator)
        losses = {"imitation_loss": policy.compute_denoising_loss(targets, features, generator)}
        sampled_features = features[: math.ceil(SAMPLED_FRACTION * len(features))]
        chunk = self.sample_chunk(sampled_features, sample_chunk_noise(policy, sampled_features, generator))
        ascent_loss = ASCENT_WEIGHT * self.value_weight * self.compute_ascent_loss(sampled_features, chunk, batch)
        losses["critic_loss"] = compute_bellman_loss(values, batch[REWARDS] + batch[DISCOUNTS] * next_values.amin(0))
        if self.state_decoder is not None:
            reconstruction = self.state_decoder(policy.context_encoder(features)).float()
            losses["reconstruction_loss"] = self.reconstruction_weight * nn.functional.mse_loss(
                reconstruction, features.detach()
            )
        return LossOutput(
            sum_losses(**losses).loss + ascent_loss, losses
        )  # the ascent loss is 0; only its gradient counts
