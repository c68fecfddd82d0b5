"""Trains Decision Diffuser (Ajay et al. 2023): a return-conditioned model of states, and inverse dynamics."""

import torch
from torch import Tensor

from deftly.algorithms.offline_rl.q_learning import sample_chunk_noise
from deftly.algorithms.offline_rl.transitions import EPISODE_RETURNS
from deftly.features.windows import ITERATION_BATCH_SIZE
from deftly.policies.decision_diffuser import DecisionDiffuserPolicy
from deftly.training.interfaces import Algorithm, Batch, BatchSource

MIN_WEIGHT = 0.03
PLAN_NOISE_STD = 0.1
"""On the plans that inverse dynamics learns from, since generated ones are not exact."""


class DecisionDiffuser(Algorithm[DecisionDiffuserPolicy]):
    is_replayable = True

    def __init__(self, policy: DecisionDiffuserPolicy, quantile: float) -> None:
        super().__init__(policy)
        self.quantile = quantile

    def fit_statistics(self, dataset: BatchSource) -> None:
        super().fit_statistics(dataset)
        returns = dataset.sample_batch(ITERATION_BATCH_SIZE, torch.Generator().manual_seed(0))[EPISODE_RETURNS]
        self.policy.target_return.copy_(returns.quantile(self.quantile))

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        policy = self.policy
        chunks, features = policy.prepare_batch(batch, generator)
        plans = policy.encode_future_states(batch)
        context, null_context = policy.build_return_contexts(features, batch[EPISODE_RETURNS])
        predicted = policy.predict_chunk(
            features, plans + PLAN_NOISE_STD * sample_chunk_noise(policy, features, generator)
        )
        errors = policy.diffusion.compute_loss(plans, context, generator, null_context) + (
            predicted - chunks
        ).square().mean(-1)
        # Only high returns will be asked for, so they get most of the weight. Given the return, that biases nothing.
        weights = MIN_WEIGHT + (batch[EPISODE_RETURNS] - policy.target_return).clamp(max=0).exp()
        return (weights * errors.mean(1)).sum() / weights.sum()
