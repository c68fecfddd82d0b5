"""AdaptDiffuser (Liang et al. 2023): a Diffuser that, late in training, also learns from its own best plans.

A dynamics model keeps only the plans whose states follow from their actions as well as those in the data do.
"""

import math

import torch
from torch import Tensor

from deftly.algorithms.offline_rl.diffuser import Diffuser
from deftly.algorithms.offline_rl.q_learning import sample_chunk_noise
from deftly.algorithms.offline_rl.transitions import RETURNS
from deftly.models.layers import build_mlp
from deftly.policies.best_of_n import BestOfNPolicy
from deftly.policies.critics import HIDDEN_DIM
from deftly.training.interfaces import Batch, LossOutput, sum_losses

REPLANNED_FRACTION = 1 / 16
CANDIDATE_COUNT = 4
DYNAMICS_ERROR_QUANTILE = 0.9
"""A generated plan's dynamics error may be as large as this quantile of the data's."""
START_FRACTION = 0.6
"""The fraction of training after which generated plans are used."""


class AdaptDiffuser(Diffuser):
    is_replayable = False

    def __init__(self, policy: BestOfNPolicy) -> None:
        super().__init__(policy)
        planner = self.planner
        horizon = planner.spec.horizon
        input_dim = planner.feature_dim + horizon * planner.action_dim
        self.dynamics = build_mlp(input_dim, 2 * HIDDEN_DIM, horizon * planner.features.state_dim)

    def compute_dynamics_error(self, features: Tensor, plans: Tensor) -> Tensor:
        """Return ``(B,)``: how far the states of `plans` are from where their actions lead."""
        action_dim = self.planner.action_dim
        expected = self.dynamics(torch.cat([features, plans[..., :action_dim].flatten(1)], 1))
        return (expected - plans[..., action_dim:].flatten(1)).square().mean(1)

    @torch.no_grad()
    def generate_plans(self, features: Tensor, max_error: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return for each row of `features` the best feasible one of a few guided plans, and whether there was one."""
        planner = self.target_network.planner
        features = features.repeat_interleave(CANDIDATE_COUNT, 0)
        plans = planner.solver.sample(
            planner.build_denoiser(features)[0], sample_chunk_noise(planner, features, generator)
        )
        is_feasible = self.compute_dynamics_error(features, plans) <= max_error
        values = planner.score_plans(features, plans).masked_fill(~is_feasible, -torch.inf)
        best_values, indices = values.view(-1, CANDIDATE_COUNT).max(1)
        return plans.unflatten(0, (-1, CANDIDATE_COUNT))[torch.arange(len(indices)), indices], best_values.isfinite()

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> LossOutput:
        plans, features = self.prepare_plans(batch, generator)
        errors = self.compute_dynamics_error(features, plans)
        dynamics_loss = errors.mean()
        value_loss = self.compute_value_loss(plans, features, batch[RETURNS], generator)
        if self.step >= START_FRACTION * self.step_count:
            count = math.ceil(REPLANNED_FRACTION * len(plans))
            max_error = errors.detach().float().quantile(DYNAMICS_ERROR_QUANTILE)
            generated, is_feasible = self.generate_plans(features[:count], max_error, generator)
            plans = torch.cat([torch.where(is_feasible[:, None, None], generated, plans[:count]), plans[count:]])
        imitation_loss = self.planner.compute_denoising_loss(plans, features, generator)
        return sum_losses(dynamics_loss=dynamics_loss, value_loss=value_loss, imitation_loss=imitation_loss)
