"""Flow Q-learning (Park et al. 2025).

A flow imitates the data. The actor takes one step: it stays near the flow's sample from the same noise, and ascends the
critic. No gradient passes through a sampling loop, and the run acts as any one-step student does.
"""

import math

import torch

from deftly.algorithms.distillation import FlowTeacher
from deftly.algorithms.offline_rl.q_learning import QLearning, sample_chunk_noise
from deftly.algorithms.offline_rl.transitions import DISCOUNTS, REWARDS
from deftly.algorithms.value_losses import compute_bellman_loss
from deftly.policies.diffusion import DiffusionPolicy
from deftly.training.interfaces import Batch, LossOutput, sum_losses

ACTOR_FRACTION = 0.5
"""The fraction of the batch that the actor learns from."""


class FQL(QLearning):
    def __init__(self, policy: DiffusionPolicy, value_weight: float) -> None:
        super().__init__(policy)
        self.value_weight = value_weight
        self.flow_teacher = FlowTeacher(policy)

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> LossOutput:
        targets, features = self.policy.prepare_batch(batch, generator)
        context = self.flow_teacher.encode_context(features)
        flow_loss = self.flow_teacher.diffusion.compute_loss(targets, context, generator).mean()
        values = self.compute_data_values(features, targets)
        next_values = self.compute_next_values(batch, generator)
        critic_loss = compute_bellman_loss(values, batch[REWARDS] + batch[DISCOUNTS] * next_values.mean(0))
        features = features[: math.ceil(ACTOR_FRACTION * len(features))]
        noise = sample_chunk_noise(self.policy, features, generator)
        flow_chunk = self.flow_teacher.sample(context, noise)
        chunk = self.sample_chunk(features, noise)
        ascent_loss = self.compute_ascent_loss(features, chunk, batch)
        loss, metrics = sum_losses(
            flow_loss=flow_loss, critic_loss=critic_loss, student_loss=(chunk - flow_chunk).square().mean()
        )
        return LossOutput(loss + self.value_weight * ascent_loss, metrics)
