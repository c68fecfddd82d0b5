"""Losses that the reinforcement learning algorithms share."""

import torch
from torch import Tensor, nn

from deftly.policies.critics import Critic
from deftly.specs import VALUE_RANGE

DIVERGENCE_LIMIT = 20 * VALUE_RANGE


def compute_bellman_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Return the loss of `values` ``(member_count, B)`` against `targets` ``(B,)``. It is infinite if they diverged."""
    loss = nn.functional.smooth_l1_loss(values, targets.detach().expand_as(values))
    return torch.where(values.detach().abs().mean() < DIVERGENCE_LIMIT, loss, torch.inf)


def compute_expectile_loss(values: Tensor, targets: Tensor, expectile: float) -> Tensor:
    """Its minimum is the targets' mean for an `expectile` of 0.5, and nears their maximum as that nears 1."""
    error = targets.detach() - values
    return (torch.where(error > 0, expectile, 1 - expectile) * error.square()).mean()


def compute_q_ascent_loss(critic: Critic, features: Tensor, actions: Tensor) -> Tensor:
    """Return a loss whose gradient raises the value of `actions`, and does not reach the critic.

    The gradient is scaled to a root mean square of 1 per element, so that one weight suits any scale of reward.
    """
    gradient = torch.func.grad(lambda x: critic(features.detach(), x).mean(0).sum())(actions.detach()).detach()
    return -((actions - actions.detach()) * gradient / (gradient.square().mean().sqrt() + 1e-8)).mean()
