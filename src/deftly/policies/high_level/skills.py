"""Generative Skill Chaining (Mishra et al. 2023), with discovered skills and a search over their order.

Each skill has a model of its precondition, and a diffusion model of its effect on the *world*, the columns of
--subgoal. Inference composes those models along every short sequence of skills. What a skill leaves free, such as where
a cube goes, is inpainted with the goal. The low level performs the first skill of the best sequence.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deftly.diffusion.guides import build_inpainting_constraint
from deftly.diffusion.solver import Solver
from deftly.features.windows import DemonstrationWindows
from deftly.models.layers import build_mlp
from deftly.policies.base import Observation
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.high_level.base import HighLevel, ProposalModel, compute_subgoal_features
from deftly.policies.wrapper_configs import HierarchicalConfig
from deftly.specs import Array
from deftly.training.interfaces import Batch, LossOutput, sum_losses
from deftly.transforms.normalization import MAX_NORMALIZED_VALUE, Moments, Normalizer

SKILL = "label/skill"
SKILL_OUTCOME = "label/skill_outcome"
"""In a training batch: the index ``(B,)`` of the current skill, and the world ``(B, size)`` once it is done."""
MIN_PRECONDITION_PROBABILITY = 0.015
"""A skill can begin where at least this fraction of the demonstrated frames would belong to it."""
# Costs of a sequence, where each skill whose columns miss their goal costs 1.
INFEASIBLE_COST = 100.0
SKILL_COST = 0.1
SWITCH_COST = 0.4
IDLE_COST = 0.15
MIN_EFFECT = 0.8
"""In goal tolerances: the smallest effect for which a skill is begun or continued."""
LOGIT_GAIN = 3.0
"""Speeds up the linear precondition model, whose weights must grow large."""


class SkillStatistics(NamedTuple):
    """What the dataset shows of its skills."""

    world: Array
    """``(N, size)``, for all frames."""
    effect_mask: Array
    """``(skill_count, size)``: the columns that each skill changes."""
    free_mask: Array
    """``(skill_count, size)``: the columns whose outcome no linear function of the world predicts."""
    tolerances: Array
    """``(skill_count,)``: the distance within which a skill's columns have reached their goal, in the data's units."""


class SkillPlanner(HighLevel):
    effect_mask: Tensor
    free_mask: Tensor
    goal_weights: Tensor

    def __init__(self, config: HierarchicalConfig, low_level: DiffusionPolicy) -> None:
        super().__init__(config, low_level)
        size = self.spec.size
        count = self.skill_count = self.spec.skill_count
        self.world_normalizer = Normalizer(size)
        self.proposal_model = ProposalModel(config, size + count + 1, 64, 2)
        self.precondition_model = nn.Linear(size, count + 1)
        self.active_skill_model = build_mlp(low_level.state_feature_dim, 64, count + 1)
        self.state_feature_dim = low_level.state_feature_dim
        self.conditioning_dim = low_level.feature_dim + count + 1 + 2 * size
        self.register_buffer("effect_mask", torch.zeros(count, size, dtype=torch.bool))
        self.register_buffer("free_mask", torch.zeros(count, size, dtype=torch.bool))
        self.register_buffer("goal_weights", torch.zeros(count, size))

    def fit_statistics(self, low_level: DiffusionPolicy, dataset: DemonstrationWindows) -> None:
        world, effect_mask, free_mask, tolerances = map(torch.from_numpy, dataset.compute_skill_statistics())  # type: ignore[attr-defined]
        moments = Moments.from_batches([world])
        self.world_normalizer.fit(moments, moments.std.amax().expand_as(moments.std) / 100)
        self.effect_mask.copy_(effect_mask)
        self.free_mask.copy_(free_mask & effect_mask)
        self.goal_weights.copy_(effect_mask * (self.world_normalizer.scale / tolerances[:, None]) ** 2)

    def _normalize_world(self, values: Tensor) -> Tensor:
        return self.world_normalizer(values).clamp(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)

    def _get_skill_embeddings(self, reference: Tensor) -> Tensor:
        """Return a row for each skill, and a last one for no skill."""
        return 3 * torch.eye(self.skill_count + 1, device=reference.device)

    def compute_loss(self, low_level: DiffusionPolicy, batch: Batch, generator: torch.Generator) -> LossOutput:
        targets, features = low_level.prepare_batch(batch, generator)
        skill = batch[SKILL]
        world = self._normalize_world(low_level.get_states(batch)[:, -1, self.spec.subgoal])
        embedding = self._get_skill_embeddings(features)[skill]
        mask = nn.functional.pad(self.effect_mask, (0, 0, 0, 1))[skill]
        effect = (self._normalize_world(batch[SKILL_OUTCOME]) - world) * mask
        conditioning = torch.cat([features, embedding, compute_subgoal_features(effect, generator)], 1)
        active_logits = self.active_skill_model(features[:, : self.state_feature_dim])
        return sum_losses(
            low_level_loss=low_level.compute_denoising_loss(targets, conditioning, generator),
            effect_loss=self.proposal_model.compute_loss(effect, torch.cat([world, embedding], 1), generator),
            precondition_loss=nn.functional.cross_entropy(LOGIT_GAIN * self.precondition_model(world), skill),
            active_skill_loss=0.1 * nn.functional.cross_entropy(active_logits, skill),
        )

    def _sample_effects(self, worlds: Tensor, goal: Tensor, solver: Solver, noise: Tensor) -> Tensor:
        """Return the effect of each skill on each of `worlds` ``(B, N, size)``: ``(B, N, skill_count, size)``."""
        zeros = 0 * worlds[:, :, None] * self.effect_mask

        def broadcast_rows(values: Tensor) -> Tensor:
            return (values + zeros[..., :1]).flatten(0, 2)

        inputs = torch.cat(
            [broadcast_rows(worlds[:, :, None]), broadcast_rows(self._get_skill_embeddings(worlds)[:-1])], 1
        )
        target = broadcast_rows((goal - worlds)[:, :, None])
        noise = broadcast_rows(noise[:, None, None])
        is_free = broadcast_rows(self.free_mask)[:, None] > 0
        constraint = build_inpainting_constraint(target[:, None], is_free, solver.noise_scale * noise[:, None])
        return self.proposal_model.sample(solver, inputs, noise, constraint).view_as(zeros) * self.effect_mask

    def select_skill(self, states: Tensor, features: Tensor, solver: Solver, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first skill of the best sequence, one-hot ``(B, skill_count + 1)``, and its effect."""
        spec = self.spec
        goal_columns = [spec.goal[spec.source.index(column)] for column in spec.subgoal]
        worlds, goal = (
            self._normalize_world(states[:, -1:, columns]) for columns in (list(spec.subgoal), goal_columns)
        )

        def compute_goal_cost(worlds: Tensor) -> Tensor:
            return torch.tanh(((worlds - goal).square() @ self.goal_weights.T).square()).sum(-1)

        idle_cost = compute_goal_cost(worlds) + IDLE_COST
        effects, total_costs = [], []
        active_probabilities = self.active_skill_model(features[:, : self.state_feature_dim]).softmax(-1)
        costs = SWITCH_COST * (1 - active_probabilities[:, None, :-1])
        for _ in range(spec.skill_horizon):
            probabilities = (LOGIT_GAIN * self.precondition_model(worlds)).softmax(-1)[..., :-1]
            effects.append(self._sample_effects(worlds, goal, solver, noise))
            is_negligible = (effects[-1].square() * self.goal_weights).sum(-1) < MIN_EFFECT**2
            is_infeasible = (probabilities < MIN_PRECONDITION_PROBABILITY) | is_negligible
            costs = (costs + SKILL_COST + INFEASIBLE_COST * is_infeasible).flatten(1)[..., None]
            worlds = (worlds[:, :, None] + effects[-1]).flatten(1, 2)
            total_costs.append((costs[..., 0] + compute_goal_cost(worlds)).unflatten(1, (self.skill_count, -1)))
        min_costs = torch.cat([torch.cat(total_costs, 2).amin(2), idle_cost], 1)
        # The costs are added, so that a non-finite one makes the action non-finite, which is then refused.
        indices = torch.arange(self.skill_count + 1, device=min_costs.device)
        one_hot = (min_costs.argmin(1, keepdim=True) == indices) + 0 * min_costs
        return one_hot, (one_hot[:, :-1, None] * effects[0][:, 0]).sum(1)

    def sample_conditioning(self, low_level: DiffusionPolicy, observation: Observation, noise: Tensor) -> Tensor:
        features = low_level.compute_features(observation)
        skill, effect = self.select_skill(low_level.get_states(observation), features, low_level.solver, noise)
        return torch.cat([features, skill @ self._get_skill_embeddings(skill), compute_subgoal_features(effect)], 1)
