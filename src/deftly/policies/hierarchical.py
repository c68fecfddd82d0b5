"""A high level that proposes a subgoal, over a diffusion policy that is conditioned on it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from deftly.features.windows import DemonstrationWindows
from deftly.models.layers import build_mlp
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.denoising import Guide
from deftly.policies.high_level.base import HighLevel
from deftly.policies.high_level.keyposes import KeyposeProposer
from deftly.policies.high_level.skills import SkillPlanner
from deftly.policies.high_level.tracks import TrackPredictor
from deftly.policies.wrapper_configs import HierarchicalConfig
from deftly.training.interfaces import Batch

_HIGH_LEVELS: dict[str, type[HighLevel]] = {
    "keyposes": KeyposeProposer,
    "skills": SkillPlanner,
    "tracks": TrackPredictor,
}


class HierarchicalPolicy(PolicyModel):
    """The last channels of its noise are the high level's. The low level never sees the observation `goal`."""

    no_density_reason = "the density of its actions is an integral over all subgoals"

    def __init__(self, config: HierarchicalConfig) -> None:
        super().__init__(config)
        base = config.base
        low_level = replace(base, features=base.features.exclude_columns(config.high_level.goal)).build_module()
        self.low_level = low_level
        self.high_level = _HIGH_LEVELS[config.high_level.kind](config, low_level)
        low_level.context_encoder = build_mlp(self.high_level.conditioning_dim, 2 * low_level.width, low_level.width)

    def fit_statistics(self, dataset: DemonstrationWindows) -> None:
        self.low_level.fit_statistics(dataset)
        self.high_level.fit_statistics(self.low_level, dataset)

    @property
    def feature_dim(self) -> int:
        return self.low_level.feature_dim + len(self.high_level.spec.goal)

    def compute_features(self, observation: Observation) -> Tensor:
        """Return the low level's features, and the goal."""
        goal = self.low_level.get_states(observation)[:, -1, list(self.high_level.spec.goal)]
        return torch.cat([self.low_level.compute_features(observation), goal.asinh()], 1)

    def list_tunable_modules(self) -> list[nn.Module]:
        return [*super().list_tunable_modules(), self.high_level.proposal_model]

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        low_level = self.low_level
        channels = low_level.features.generated_dim
        proposal_noise = noise[..., channels:].flatten(1)[:, : self.high_level.spec.size]
        conditioning = self.high_level.sample_conditioning(low_level, observation, proposal_noise)
        problem = low_level.build_problem(conditioning, low_level.get_states(observation)[:, -1:])
        return problem.sample_actions(noise[..., :channels], guides)

    def compute_imitation_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """Train both levels end to end, since a plain batch has no subgoal labels."""
        return self.low_level.compute_sample_loss(self, batch, generator)
