"""Reward-weighted regression (Peters and Schaal 2007), with weights of 0 or 1: the policy imitates its own successes.

It needs no critic, and each success is a new demonstration, which is what a policy lacks if it saw too few.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deftly.algorithms.online_rl.base import OnlineAlgorithm, TransitionBatch, unfreeze_denoiser
from deftly.algorithms.online_rl.config import OnlineConfig
from deftly.data.windows import WindowIndex
from deftly.envs.rollout import Rollout
from deftly.policies.diffusion import DiffusionPolicy
from deftly.randomness import sample_normal
from deftly.training.interfaces import Batch

EXPLORATION_DECAY = 0.035
MIN_EXPLORATION_SCALE = 0.12
FEATURE_NOISE_STD = 0.2
"""Without it, each episode is memorized, together with the exploration noise that it happened to have."""
ELITE_FRACTION = 1 / 8
"""In a round without a success, this fraction of the episodes, the best, is imitated instead."""


class RWR(OnlineAlgorithm[DiffusionPolicy]):
    replay_rounds = 30
    noise_draw_count = 3
    noise_correlation = 0.93  # the policy's own feedback would cancel uncorrelated noise
    exploration_scale: Tensor

    def __init__(self, policy: DiffusionPolicy, config: OnlineConfig) -> None:
        super().__init__(policy, config)
        unfreeze_denoiser(policy, uses_low_learning_rate=False)
        self.register_buffer("exploration_scale", torch.ones(()))

    def explore(self, observation: Batch, noise: Tensor) -> tuple[Tensor, Batch]:
        inputs = self.policy.prepare_inputs(observation)
        features = self.policy.encode_inputs(inputs)
        problem = self.policy.build_problem(features, inputs.state)
        # It will imitate this noise too. So some episodes get little, and all get less after each round with a success.
        offset = self.config.exploration_std * self.exploration_scale * noise[1, :, :1] * noise[2, :, :1, :1].abs()
        return problem.codec.decode(problem.sample(noise[0]) + offset), {"features": features, "state": inputs.state}

    def build_transitions(self, rollouts: Sequence[Rollout]) -> TransitionBatch:
        successes = [rollout for rollout in rollouts if rollout.success]
        self.exploration_scale.lerp_(torch.tensor(MIN_EXPLORATION_SCALE), EXPLORATION_DECAY if successes else 0.0)
        elite = (
            successes
            or sorted(rollouts, key=lambda rollout: -rollout.score)[: math.ceil(ELITE_FRACTION * len(rollouts))]
        )
        lengths = np.array([len(rollout.actions) for rollout in elite])
        ends = lengths.cumsum()
        starts = np.concatenate(
            [np.arange(end - length, end, self.n_executed) for length, end in zip(lengths, ends, strict=True)]
        )
        action_frames = WindowIndex(ends, 1, self.policy.spec.horizon).get_frame_indices(starts)[1]
        columns = {
            key: np.stack([record[key] for rollout in elite for record in rollout.log]) for key in ("features", "state")
        }
        columns["actions"] = np.concatenate([rollout.actions for rollout in elite])[action_frames]
        return {key: torch.from_numpy(values) for key, values in columns.items()}

    def compute_loss(self, batch: TransitionBatch, generator: torch.Generator) -> Tensor:
        noise = sample_normal(generator, *batch["features"].shape).to(batch["features"])
        targets = self.policy.encode_actions(batch["actions"], batch["state"])
        return self.policy.compute_denoising_loss(targets, batch["features"] + FEATURE_NOISE_STD * noise, generator)
