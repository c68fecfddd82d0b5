"""What the policies that generate future states share."""

import torch
from torch import Tensor

from deftly.features.windows import ITERATION_BATCH_SIZE, DemonstrationWindows
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.config import DiffusionPolicyConfig, WrapperConfig
from deftly.policies.diffusion import DiffusionPolicy
from deftly.training.interfaces import Batch
from deftly.transforms.normalization import MAX_NORMALIZED_VALUE, Moments, Normalizer

FUTURE_STATES = "label/future_states"
"""In a training batch, the state after each action, ``(B, horizon, D)``."""


class StatePlannerPolicy(DiffusionPolicy):
    """Generates each future state as its change from the present one, which a plan thus always starts from."""

    no_density_reason = "the density of its actions is an integral over all future states"

    def __init__(self, config: WrapperConfig[DiffusionPolicyConfig]) -> None:
        spec = config.get_spec()
        super().__init__(config.base, sample_dim=spec.noise_size)
        self.spec = spec
        self.delta_normalizer = Normalizer(spec.horizon, self.features.state_dim)

    def _compute_deltas(self, batch: Batch) -> Tensor:
        return batch[FUTURE_STATES] - self.get_states(batch)[:, -1:]

    def fit_statistics(self, dataset: DemonstrationWindows) -> None:
        super().fit_statistics(dataset)
        batch = dataset.sample_batch(8 * ITERATION_BATCH_SIZE, torch.Generator().manual_seed(0))
        moments = Moments.from_batches([self._compute_deltas(batch)])
        self.delta_normalizer.fit(moments, moments.std.amax().expand_as(moments.std) / 100)

    def encode_future_states(self, batch: Batch) -> Tensor:
        return self.delta_normalizer(self._compute_deltas(batch)).clamp(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)

    def compute_imitation_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        return self.compute_sample_loss(self, batch, generator)

    def compute_log_likelihood(self, observation: Observation, actions: Tensor, step_count: int) -> Tensor:
        return PolicyModel.compute_log_likelihood(self, observation, actions, step_count)
