"""Composes any policies from their samples alone.

Each member's samples give a kernel density estimate. Of all members' samples, the one with the highest weighted mean
log-density is executed: an approximate mode of the product that `EnsemblePolicy` samples from. It is always a chunk
that some member generated, so it suits rotations, one-step policies and exported files, which have no score to average.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from deftly.policies.base import Observation, PolicyModel
from deftly.policies.candidates import sample_candidates, select_best
from deftly.policies.denoising import Guide
from deftly.policies.ensemble_configs import ConsensusConfig

BANDWIDTH = 0.3
"""Of the kernel, in standard deviations of all candidates."""


class ConsensusPolicy(PolicyModel):
    no_density_reason = "selecting one of several samples has no closed-form density"

    def __init__(self, config: ConsensusConfig) -> None:
        super().__init__(config)
        self.members = nn.ModuleList(member.build_module() for member in config.members)
        self.weights = config.weights
        self.candidate_count = config.candidates

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        count = self.candidate_count
        candidates = torch.cat(
            [sample_candidates(member, observation, noise, guides, count) for member in self.iterate_wrapped()]
        )
        centered = candidates - candidates.mean(0)
        # The floor keeps a dimension on which all agree from amplifying rounding errors.
        floor = (1e-3 * candidates.abs().amax((0, 2), keepdim=True)).square() + 1e-12
        scaled = centered * (centered.square().mean((0, 2), keepdim=True) + floor).rsqrt() / BANDWIDTH
        log_kernel = -(scaled[:, None] - scaled[None]).square().mean((3, 4)) / 2
        log_densities = log_kernel.unflatten(1, (-1, count)).logsumexp(2)
        scores = (log_densities * log_densities.new_tensor(self.weights)[:, None]).sum(1)
        return select_best(candidates, scores, guides)
