"""Wrappers that steer any policy at inference time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from deftly.policies.base import Observation, PolicyModel
from deftly.policies.candidates import sample_candidates, select_best
from deftly.policies.denoising import Guide

RESAMPLING_CANDIDATES = 32


class GuidedPolicy(PolicyModel):
    """`base`, with the guides that `build_guides` makes for each batch. They are applied after the caller's."""

    def __init__(self, base: PolicyModel, build_guides: Callable[[Observation], Sequence[Guide]]) -> None:
        super().__init__(base.config)
        self.spec = base.spec
        self.base = base
        self.build_guides = build_guides

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        return self.base.sample_actions(observation, noise, [*guides, *self.build_guides(observation)])


class ResampledPolicy(PolicyModel):
    """Draws one of several samples of `base`, with probability proportional to ``exp(-cost)``.

    That is sampling-importance-resampling of ``density · exp(-cost)``, which needs neither a score nor a gradient.
    """

    def __init__(self, base: PolicyModel, cost: Callable[[Tensor], Tensor]) -> None:
        super().__init__(base.config)
        self.spec = replace(base.spec, noise_draws=RESAMPLING_CANDIDATES * ((base.spec.noise_draws or 1) + 1))
        self.base = base
        self.cost = cost

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        selection_noise, base_noise = noise[:RESAMPLING_CANDIDATES, :, 0, 0], noise[RESAMPLING_CANDIDATES:]
        candidates = sample_candidates(self.base, observation, base_noise, guides, RESAMPLING_CANDIDATES)
        costs = self.cost(candidates.flatten(0, 1)).unflatten(0, (RESAMPLING_CANDIDATES, -1))
        gumbel_noise = -(-torch.special.log_ndtr(selection_noise)).clamp(min=1e-20).log()
        return select_best(candidates, gumbel_noise - costs.clamp(max=1e30))
