"""Diffuser (Janner et al. 2022).

One model generates actions and the states that they lead to. Another predicts the return of a noisy plan, and its
gradient guides each denoising step.
"""

import torch
from torch import Tensor, nn

from deftly.diffusion.guides import apply_gradient_guidance
from deftly.diffusion.types import Context, Denoiser, NoiseLevel
from deftly.models.layers import build_mlp
from deftly.policies.critics import HIDDEN_DIM
from deftly.policies.denoising import ActionCodec
from deftly.policies.state_planner import StatePlannerPolicy
from deftly.policies.wrapper_configs import DiffuserConfig
from deftly.transforms.precision import disable_autocast


class PlanValueModel(nn.Module):
    """Predicts the return of plans ``(B, T, D)`` at a noise level, given features ``(B, F)``."""

    def __init__(self, feature_dim: int, plan_size: int) -> None:
        super().__init__()
        self.context = build_mlp(feature_dim + 1, HIDDEN_DIM, HIDDEN_DIM)
        self.plan = nn.Linear(plan_size, HIDDEN_DIM)
        self.hidden = nn.Linear(HIDDEN_DIM, HIDDEN_DIM)
        self.head = nn.Linear(HIDDEN_DIM, 1)

    def forward(self, features: Tensor, plans: Tensor, level: NoiseLevel) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values ``(B,)``, and the pre-activations of both hidden layers."""
        with disable_autocast(plans):
            time = 0 * features[:, :1] + (level.t.reshape(-1, 1) if isinstance(level.t, Tensor) else level.t)
            first = self.context(torch.cat([features, time], 1)) + self.plan((plans / level.scale).flatten(1))
            second = self.hidden(nn.functional.silu(first))
            return self.head(nn.functional.silu(second))[:, 0], first, second

    def compute_gradient(self, features: Tensor, plans: Tensor, level: NoiseLevel) -> Tensor:
        """Return the gradient with respect to `plans`. It is written out, since an exported graph has no autograd."""
        _, first, second = self(features, plans, level)
        gradient = (self.head.weight * _compute_silu_derivative(second)) @ self.hidden.weight
        return (gradient * _compute_silu_derivative(first) @ self.plan.weight).unflatten(
            1, plans.shape[1:]
        ) / level.scale


def _compute_silu_derivative(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class DiffuserPolicy(StatePlannerPolicy):
    """A plan is ``(B, horizon, A + D)``: each action, and the state after it."""

    def __init__(self, config: DiffuserConfig) -> None:
        super().__init__(config)
        self.value_weight = config.value_weight
        self.action_dim = self.features.generated_dim
        self.plan_dim = self.action_dim + self.features.state_dim
        self.value_model = PlanValueModel(self.feature_dim, self.spec.horizon * self.plan_dim)

    def build_denoiser(self, features: Tensor, guidance: float = 1.0) -> tuple[Denoiser, Context]:
        def compute_gradient(x: Tensor, level: NoiseLevel) -> Tensor:
            return self.value_weight * self.value_model.compute_gradient(features, x, level)

        denoiser, context = super().build_denoiser(features, guidance)
        return apply_gradient_guidance(denoiser, compute_gradient), context

    def build_codec(self, features: Tensor, state: Tensor) -> ActionCodec:
        return ActionCodec(
            lambda actions: nn.functional.pad(self.encode_actions(actions, state), (0, self.features.state_dim)),
            lambda plans: self.decode_actions(plans[..., : self.action_dim], state),
            self.diffusion.space,
            channel_mask=(torch.arange(self.plan_dim, device=state.device) < self.action_dim).float(),
        )

    def score_plans(self, features: Tensor, plans: Tensor) -> Tensor:
        """Return the predicted return ``(B,)`` of clean `plans`."""
        return self.value_model(features, plans, NoiseLevel(0.0, 1.0, 0.0))[0]
