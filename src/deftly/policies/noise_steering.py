"""Diffusion steering (Wagenmaker et al. 2025), with a residual (Johannink et al. 2019), around any policy.

A small actor shifts the noise that the executed actions start from, which selects among what the base policy can do,
and adds a residual to those actions, which reaches a little beyond it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from deftly.diffusion.types import Denoiser, Estimate, NoiseLevel
from deftly.models.layers import build_mlp
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.config import DiffusionPolicyConfig
from deftly.policies.critics import HIDDEN_DIM
from deftly.policies.denoising import ActionCodec, DenoisingProblem, Guide, repeat_batch
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.wrapper_configs import NoiseSteeringConfig

MAX_STEERING = 3.0
"""In standard deviations of the exploration."""


def tile_channels(values: Tensor, target: Tensor) -> Tensor:
    """Repeat or crop the last axis of `values` to that of `target`, whose layout depends on the policy."""
    channels = target.shape[-1]
    return (
        values if values.shape[-1] == channels else values[..., [index % values.shape[-1] for index in range(channels)]]
    )


@dataclass(frozen=True)
class SteeringGuide(Guide):
    """Adds `noise_shift` ``(B, n_executed, C)`` to the first steps' noise, and `residual` ``(B, 1, C)`` to all."""

    noise_shift: Tensor
    residual: Tensor

    def shift_source(self, source: Tensor, codec: ActionCodec) -> Tensor:
        rest = source.shape[-2] - codec.past_action_count - self.noise_shift.shape[1]
        return source + nn.functional.pad(
            tile_channels(self.noise_shift, source), (0, 0, codec.past_action_count, rest)
        )

    def wrap_denoiser(self, denoiser: Denoiser, codec: ActionCodec) -> Denoiser:
        def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
            estimate = denoiser(x, current_level, next_level)
            if next_level.sigma:
                return estimate
            residual = tile_channels(self.residual, estimate.clean)
            return Estimate(
                estimate.clean + residual, estimate.noise - current_level.alpha / current_level.sigma * residual
            )

        return denoise if codec.denoises_actions else denoiser

    def correct_actions(self, actions: Tensor, codec: ActionCodec) -> Tensor:
        if codec.denoises_actions:
            return actions
        chunk = codec.encode(actions)
        return codec.decode(chunk + tile_channels(self.residual, chunk))

    def repeat_batch(self, count: int) -> Self:
        return replace(
            self, noise_shift=repeat_batch(self.noise_shift, count), residual=repeat_batch(self.residual, count)
        )


class NoiseSteeringPolicy(PolicyModel):
    """*Steering* is ``(B, n_executed + 1, C)``: a shift of each step's noise, then one residual for all steps."""

    no_density_reason = "its actor shifts the noise and the actions by amounts that the ODE does not model"
    steering_scales: Tensor

    def __init__(self, config: NoiseSteeringConfig) -> None:
        super().__init__(config)
        self.base = config.base.build_module()
        self.steering_shape = (self.spec.n_executed + 1, config.get_features().generated_dim)
        # A plain diffusion policy already has a trained embedding of its features.
        is_plain = isinstance(config.base, DiffusionPolicyConfig)
        width = config.list_leaves()[0].network.width if is_plain else HIDDEN_DIM
        output_layer = nn.Linear(HIDDEN_DIM, self.steering_shape[0] * self.steering_shape[1])
        self.actor = nn.Sequential(
            nn.LayerNorm(width), build_mlp(width, HIDDEN_DIM, HIDDEN_DIM), nn.SiLU(), output_layer
        )
        self.embedding = None if is_plain else nn.Linear(self.base.feature_dim, width)
        nn.init.zeros_(output_layer.weight)  # until it is trained, it changes nothing
        nn.init.zeros_(output_layer.bias)
        self.register_buffer("steering_scales", torch.zeros(2))

    def compute_steering(self, features: Tensor) -> Tensor:
        if self.embedding is None:
            assert isinstance(self.base, DiffusionPolicy)
            embedded = self.base.build_context(features).vector
        else:
            embedded = self.embedding(features)
        return MAX_STEERING * torch.tanh(self.actor(embedded) / MAX_STEERING).unflatten(1, self.steering_shape)

    def build_guide(self, steering: Tensor) -> SteeringGuide:
        return SteeringGuide(self.steering_scales[0] * steering[:, :-1], self.steering_scales[1] * steering[:, -1:])

    def build_problem(self, features: Tensor, state: Tensor) -> DenoisingProblem:
        """As `DiffusionPolicy.build_problem`, if `base` is one."""
        assert isinstance(self.base, DiffusionPolicy)
        return self.base.build_problem(features, state).with_guides([self.build_guide(self.compute_steering(features))])

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        guide = self.build_guide(self.compute_steering(self.base.compute_features(observation)))
        return self.base.sample_actions(observation, noise, [guide, *guides])
