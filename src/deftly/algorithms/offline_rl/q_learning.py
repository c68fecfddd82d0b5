"""What DQL and FQL share: a Q-function of whole chunks, and its one-step backup."""

import torch
from torch import Tensor

from deftly.algorithms.offline_rl.transitions import get_next_window
from deftly.algorithms.value_losses import compute_q_ascent_loss
from deftly.policies.best_of_n import build_q_function, get_executed_chunk
from deftly.policies.diffusion import DiffusionPolicy
from deftly.randomness import sample_normal
from deftly.training.interfaces import Algorithm, Batch


def sample_chunk_noise(policy: DiffusionPolicy, features: Tensor, generator: torch.Generator) -> Tensor:
    """Return standard normal noise for one sample per row of `features`."""
    return sample_normal(generator, len(features), *policy.spec.noise_shape(1)[-2:]).to(features)


class QLearning(Algorithm[DiffusionPolicy]):
    is_replayable = True

    def __init__(self, policy: DiffusionPolicy) -> None:
        super().__init__(policy)
        self.critic = build_q_function(policy)

    def sample_chunk(self, features: Tensor, noise: Tensor) -> Tensor:
        return self.policy.solver.sample(self.policy.build_denoiser(features)[0], noise)

    def compute_data_values(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the values ``(member_count, B)`` of the demonstrated chunks `targets`."""
        return self.critic(features.detach(), targets[:, : self.policy.spec.n_executed])

    @torch.no_grad()
    def compute_next_values(self, batch: Batch, generator: torch.Generator) -> Tensor:
        """Return the target network's values ``(member_count, B)`` of what the policy would do next."""
        inputs = self.policy.prepare_inputs(get_next_window(batch))
        features = self.policy.encode_inputs(inputs)
        chunk = self.sample_chunk(features, sample_chunk_noise(self.policy, features, generator))
        return self.target_network.critic(features, get_executed_chunk(self.policy, chunk, inputs.state))

    def compute_ascent_loss(self, features: Tensor, chunk: Tensor, batch: Batch) -> Tensor:
        """Return the loss that raises the value of `chunk`, sampled for the first rows of `batch`."""
        state = self.policy.get_states(batch)[: len(chunk), -1:]
        return compute_q_ascent_loss(self.critic, features, get_executed_chunk(self.policy, chunk, state))
