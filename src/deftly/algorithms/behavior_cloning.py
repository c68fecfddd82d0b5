"""Behavior cloning: the policy's own imitation loss."""

import torch
from torch import Tensor

from deftly.policies.base import PolicyModel
from deftly.training.interfaces import Algorithm, Batch


class BehaviorCloning(Algorithm[PolicyModel]):
    is_replayable = True

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        return self.policy.compute_loss(batch, generator)
