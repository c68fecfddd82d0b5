"""Trains both levels of a hierarchy on labeled subgoals."""

import torch

from deftly.policies.hierarchical import HierarchicalPolicy
from deftly.training.interfaces import Algorithm, Batch, LossOutput


class HierarchicalImitation(Algorithm[HierarchicalPolicy]):
    is_replayable = True

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> LossOutput:
        return self.policy.high_level.compute_loss(self.policy.low_level, batch, generator)
