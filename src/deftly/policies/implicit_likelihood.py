"""An imitation loss for policies that have no denoising loss on actions."""

from collections.abc import Callable

import torch
from torch import Tensor

from deftly.data.dataset import ACTION
from deftly.policies.base import PolicyModel
from deftly.policies.candidates import sample_candidates
from deftly.randomness import sample_normal
from deftly.training.interfaces import Batch

CANDIDATE_COUNT = 4


def compute_implicit_likelihood_loss(
    policy: PolicyModel, normalize: Callable[[Tensor], Tensor], batch: Batch, generator: torch.Generator
) -> Tensor:
    """IMLE (Li and Malik 2018): move the nearest of a few samples towards each demonstrated chunk.

    Gradients flow through sampling. Unlike regression, it does not average the modes of the data.
    """
    actions = batch[ACTION]
    draw_count = CANDIDATE_COUNT * (policy.spec.noise_draws or 1)
    noise = sample_normal(generator, len(actions), draw_count, *policy.spec.noise_shape(1)[-2:]).to(actions)
    candidates = sample_candidates(policy, batch, noise.transpose(0, 1), (), CANDIDATE_COUNT)
    target = normalize(actions)
    squared_errors = torch.stack([(normalize(candidate) - target).square().mean((1, 2)) for candidate in candidates])
    return (squared_errors.amin(0) + 0.01**2).sqrt().mean()
