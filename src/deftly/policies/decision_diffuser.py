"""Decision Diffuser (Ajay et al. 2023).

It generates states alone, conditioned on the return by classifier-free guidance. Inverse dynamics gives the actions.
The return is the whole episode's, and inference asks for a high quantile of the data's. The return-to-go would be a
poorer condition: from a bad state little is ever earned, so little would be asked for.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from deftly.diffusion.types import Context, Denoiser
from deftly.models.layers import build_mlp
from deftly.policies.base import Observation
from deftly.policies.critics import HIDDEN_DIM
from deftly.policies.denoising import ActionCodec, Guide, correct_actions
from deftly.policies.state_planner import StatePlannerPolicy
from deftly.policies.wrapper_configs import DecisionDiffuserConfig
from deftly.specs import VALUE_RANGE


class DecisionDiffuserPolicy(StatePlannerPolicy):
    target_return: Tensor

    def __init__(self, config: DecisionDiffuserConfig) -> None:
        super().__init__(config)
        horizon = self.spec.horizon
        self.register_buffer("target_return", torch.zeros(()))
        self.return_encoder = build_mlp(1, self.width, self.width)
        self.inverse_dynamics = nn.Sequential(
            build_mlp(self.feature_dim + horizon * self.features.state_dim, 2 * HIDDEN_DIM, 2 * HIDDEN_DIM),
            nn.SiLU(),
            nn.Linear(2 * HIDDEN_DIM, horizon * self.features.generated_dim),
        )

    def list_tunable_modules(self) -> list[nn.Module]:
        return [*super().list_tunable_modules(), self.inverse_dynamics]

    def build_return_contexts(self, features: Tensor, returns: Tensor) -> tuple[Context, Context]:
        """Return the context with `returns` ``(B or 1,)``, and the one without."""
        context = self.build_context(features)
        return Context(context.vector + self.return_encoder(returns[:, None] * 4 / VALUE_RANGE)), context

    def build_denoiser(self, features: Tensor, guidance: float = 1.0) -> tuple[Denoiser, Context]:
        context, null_context = self.build_return_contexts(features, self.target_return[None])
        return self.diffusion.build_denoiser(context, guidance, null_context), context

    def predict_chunk(self, features: Tensor, plans: Tensor) -> Tensor:
        """Return the normalized actions ``(B, horizon, A)`` that lead through the states `plans`."""
        output = self.inverse_dynamics(torch.cat([features, plans.flatten(1)], 1))
        return output.float().unflatten(1, (self.spec.horizon, -1))

    def build_codec(self, features: Tensor, state: Tensor) -> ActionCodec:
        return replace(super().build_codec(features, state), denoises_actions=False)

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        inputs = self.prepare_inputs(observation)
        features = self.encode_inputs(inputs)
        problem = self.build_problem(features, inputs.state)
        action_codec = problem.codec
        plan_codec = replace(
            action_codec, decode=lambda plans: action_codec.decode(self.predict_chunk(features, plans))
        )
        actions = plan_codec.decode(replace(problem, codec=plan_codec).sample(noise, guides))
        return correct_actions(actions, action_codec, guides)
