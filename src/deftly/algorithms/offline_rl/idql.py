"""Implicit diffusion Q-learning (Hansen-Estruch et al. 2023).

The policy only imitates. Values are learned from the data's own actions, and inference takes the best of N samples.
"""

import torch

from deftly.algorithms.offline_rl.transitions import DISCOUNTS, REWARDS, get_next_window
from deftly.algorithms.value_losses import compute_bellman_loss, compute_expectile_loss
from deftly.policies.best_of_n import BestOfNPolicy
from deftly.policies.critics import Critic
from deftly.training.interfaces import Algorithm, Batch, LossOutput, sum_losses


class IDQL(Algorithm[BestOfNPolicy]):
    is_replayable = True

    def __init__(self, policy: BestOfNPolicy, expectile: float) -> None:
        super().__init__(policy)
        self.expectile = expectile
        self.value = Critic(policy.feature_dim, member_count=1)

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> LossOutput:
        base = self.policy.base
        critic = self.policy.critic
        target_critic = self.target_network.policy.critic
        assert critic is not None
        assert target_critic is not None
        targets, features = base.prepare_batch(batch, generator)
        inputs = (features.detach(), targets[:, : base.spec.n_executed])
        with torch.no_grad():
            q_values = target_critic(*inputs).amin(0)
            next_values = self.value(base.compute_features(get_next_window(batch)))[0]
        return sum_losses(
            imitation_loss=base.compute_denoising_loss(targets, features, generator),
            value_loss=compute_expectile_loss(self.value(inputs[0])[0], q_values, self.expectile),
            critic_loss=compute_bellman_loss(critic(*inputs), batch[REWARDS] + batch[DISCOUNTS] * next_values),
        )
