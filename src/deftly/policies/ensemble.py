"""PoCo (Wang et al. 2024): several policies denoise one chunk, following the weighted mean of their scores.

Members normalize actions differently, so each denoises in its own units, from the same noise, and their clean
estimates are averaged in the data's units. Where the units agree, that is `compose_denoisers`.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from deftly.diffusion.guides import project_estimate
from deftly.diffusion.types import Estimate, NoiseLevel
from deftly.geometry.spaces import Euclidean
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.denoising import ActionCodec, DenoisingProblem, Guide
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.ensemble_configs import EnsembleConfig


class EnsemblePolicy(PolicyModel):
    """A sample holds the members' chunks side by side, ``(B, horizon, member_count · A)``."""

    no_density_reason = "a product of densities has an unknown normalizing constant"

    def __init__(self, config: EnsembleConfig) -> None:
        super().__init__(config)
        self.members = nn.ModuleList(member.build_module() for member in config.members)
        self.weights = config.weights

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        problems = [member.condition_on(observation) for member in self.members if isinstance(member, DiffusionPolicy)]
        count = len(problems)

        def encode(actions: Tensor) -> Tensor:
            return torch.cat([problem.codec.encode(actions) for problem in problems], -1)

        def decode(sample: Tensor) -> Tensor:
            parts = zip(problems, sample.chunk(count, -1), self.weights, strict=True)
            return torch.stack([weight * problem.codec.decode(chunk) for problem, chunk, weight in parts], -1).sum(-1)

        def denoise_separately(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
            parts = zip(problems, x.chunk(count, -1), strict=True)
            estimates = [problem.denoiser(chunk, current_level, next_level) for problem, chunk in parts]
            return Estimate(*(torch.cat(field, -1) for field in zip(*estimates, strict=True) if field[0] is not None))

        solver = replace(problems[0].solver, space=Euclidean(count * noise.shape[-1]))
        denoiser = project_estimate(denoise_separately, lambda clean, _: encode(decode(clean)))
        problem = DenoisingProblem(denoiser, solver, ActionCodec(encode, decode, solver.space))
        return problem.sample_actions(torch.cat([noise] * count, -1), guides)
