"""Diffusion policy policy optimization (Ren et al. 2025).

Every denoising step gets some Gaussian noise, which makes it an action with a likelihood; so flows are tuned as
diffusions are (as in ReinFlow, Zhang et al. 2025). PPO then credits each step with its chunk's advantage.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from deftly.algorithms.online_rl.base import OnlineAlgorithm, TransitionBatch, unfreeze_denoiser
from deftly.algorithms.online_rl.config import OnlineConfig
from deftly.algorithms.value_losses import compute_bellman_loss
from deftly.diffusion.samplers import DDIM
from deftly.envs.rollout import Rollout
from deftly.policies.critics import Critic
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.noise_steering import NoiseSteeringPolicy
from deftly.training.interfaces import Batch

CLIP_RANGE = 0.2
GAE_LAMBDA = 0.9
WARMUP_ROUNDS = 2
"""In which only the critic learns."""


class DPPO(OnlineAlgorithm[DiffusionPolicy | NoiseSteeringPolicy]):
    replay_rounds = 1

    def __init__(self, policy: DiffusionPolicy | NoiseSteeringPolicy, config: OnlineConfig) -> None:
        super().__init__(policy, config)
        unfreeze_denoiser(self.diffusion_policy, uses_low_learning_rate=True)
        self.critic = Critic(policy.feature_dim, member_count=1)
        sampler = DDIM(min_std=config.exploration_std)
        self.solver = replace(self.diffusion_policy.solver, sampler=sampler, is_stochastic=True, noise_scale=1.0)
        self.noise_draw_count = len(self.solver.levels)

    @property
    def diffusion_policy(self) -> DiffusionPolicy:
        return next(module for module in self.policy.modules() if isinstance(module, DiffusionPolicy))

    def explore(self, observation: Batch, noise: Tensor) -> tuple[Tensor, Batch]:
        inputs = self.diffusion_policy.prepare_inputs(observation)
        features = self.diffusion_policy.encode_inputs(inputs)
        problem = self.policy.build_problem(features, inputs.state)
        start = self.solver.levels[0].scale * problem.build_source(problem.solver.noise_scale * noise[0])
        # Only the executed actions are perturbed and credited: the rest would add variance, and change no outcome.
        is_executed = torch.arange(self.policy.spec.horizon)[:, None] < self.n_executed
        steps = list(self.solver.iterate_steps(problem.denoiser, noise * is_executed, start=start))
        chain = torch.stack([start, *(step.result for step in steps)], 1)
        log_probs = self._compute_log_probs(torch.stack([step.step.mean for step in steps], 1), chain)
        record = {"features": features, "state": inputs.state, "chain": chain, "log_probs": log_probs}
        return problem.codec.decode(steps[-1].result), record

    def _compute_log_probs(self, means: Tensor, chain: Tensor) -> Tensor:
        """Return ``(B, step_count)``, up to a constant."""
        return -((chain[:, 1:] - means)[:, :, : self.n_executed] / self.config.exploration_std).square().sum((2, 3)) / 2

    def compute_ratios(self, batch: TransitionBatch) -> Tensor:
        """Return ``(B, step_count)``: how much likelier each recorded step is now than when it was taken."""
        denoiser = self.policy.build_problem(batch["features"], batch["state"]).denoiser
        means = [
            self.solver.sampler.step(denoiser, self.solver.space, x, *levels).mean
            for x, levels in zip(batch["chain"].unbind(1), pairwise(self.solver.levels), strict=False)
        ]
        return (self._compute_log_probs(torch.stack(means, 1), batch["chain"]) - batch["log_probs"]).clamp(max=5).exp()

    def build_transitions(self, rollouts: Sequence[Rollout]) -> TransitionBatch:
        return self.compute_advantages(super().build_transitions(rollouts))

    @torch.no_grad()
    def compute_advantages(self, transitions: TransitionBatch) -> TransitionBatch:
        """Add `returns` and standardized `advantages`, by generalized advantage estimation."""
        values = self.critic(transitions["features"])[0]
        next_values = self.critic(transitions["next"])[0]
        estimates = (transitions["rewards"] + transitions["discounts"] * next_values - values).numpy()
        decays = (GAE_LAMBDA * transitions["discounts"] * ~transitions["last"]).numpy()
        for row in np.arange(len(estimates) - 1)[::-1]:
            estimates[row] += decays[row] * estimates[row + 1]
        advantages = torch.from_numpy(estimates)
        standardized = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        return transitions | {"returns": values + advantages, "advantages": standardized.clamp(-5, 5)}

    def compute_loss(self, batch: TransitionBatch, generator: torch.Generator) -> Tensor:
        loss = compute_bellman_loss(self.critic(batch["features"]), batch["returns"])
        if self.step < WARMUP_ROUNDS * self.config.method_spec.updates_per_round:
            return loss
        ratios = self.compute_ratios(batch)
        advantages = batch["advantages"][:, None]
        return (
            loss - torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages).mean()
        )
