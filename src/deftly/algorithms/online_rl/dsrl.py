"""Trains the actor of a `NoiseSteeringPolicy`, off-policy. The policy that it wraps does not change.

The critic values the steering, not the actions: these follow from the state so closely that it could not tell their
effect from the state's.
"""

import torch
from torch import Tensor

from deftly.algorithms.online_rl.base import OnlineAlgorithm, TransitionBatch
from deftly.algorithms.online_rl.config import OnlineConfig
from deftly.algorithms.value_losses import compute_bellman_loss
from deftly.policies.critics import Critic
from deftly.policies.noise_steering import NoiseSteeringPolicy, tile_channels
from deftly.randomness import sample_normal
from deftly.training.interfaces import Batch

STEERING_PENALTY = 0.02
"""The value that steering one element by one standard deviation of the exploration must gain."""
WARMUP_ROUNDS = 3
"""In which only the critic learns."""


class DSRL(OnlineAlgorithm[NoiseSteeringPolicy]):
    def __init__(self, policy: NoiseSteeringPolicy, config: OnlineConfig) -> None:
        super().__init__(policy, config)
        for module in (policy.actor, policy.embedding):
            if module is not None:
                module.requires_grad_(True)
        if not policy.steering_scales.any():
            noise_scale = policy.config.get_options().get("noise_scale", 1.0)
            policy.steering_scales.copy_(torch.tensor([noise_scale, config.exploration_std]))
        self.noise_draw_count = 2 + (policy.spec.noise_draws or 0)
        self.critic = Critic(policy.feature_dim + policy.steering_shape[0] * policy.steering_shape[1])
        self.value = Critic(policy.feature_dim, member_count=1)

    def explore(self, observation: Batch, noise: Tensor) -> tuple[Tensor, Batch]:
        policy = self.policy
        features = policy.compute_features(observation)
        mean = policy.compute_steering(features)
        first_step = policy.spec.past_action_count
        perturbation = torch.cat([noise[0, :, first_step : first_step + self.n_executed], noise[1, :, :1]], 1)
        perturbation = tile_channels(perturbation, mean)
        steering = mean + perturbation
        if policy.spec.noise_draws:  # no single draw determines the action, so the perturbation is added to all
            base_noise, applied = noise[2:], steering
        else:  # the policy's own noise is the perturbation of that noise
            base_noise, applied = noise[0], torch.cat([mean[:, :-1], steering[:, -1:]], 1)
        actions = policy.base.sample_actions(observation, base_noise, [policy.build_guide(applied)])
        return actions, {"features": features, "steering": steering}

    def compute_loss(self, batch: TransitionBatch, generator: torch.Generator) -> Tensor:
        features = batch["features"]
        with torch.no_grad():
            targets = batch["rewards"] + batch["discounts"] * self.value(batch["next"])[0]
        steering = self.policy.compute_steering(features)
        q_values = self.target_network.critic(
            features, steering + 0.5 * sample_normal(generator, *steering.shape).to(steering)
        )
        loss = compute_bellman_loss(self.critic(features, batch["steering"]), targets)
        loss = loss + compute_bellman_loss(self.value(features), q_values.mean(0))
        if self.step < WARMUP_ROUNDS * self.config.method_spec.updates_per_round:
            return loss
        return loss + (STEERING_PENALTY / 2 * steering.square().sum((1, 2)) - q_values.mean(0)).mean()
