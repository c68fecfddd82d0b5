"""ChainedDiffuser (Xian et al. 2023) and Hierarchical Diffusion Policy (Ma et al. 2024).

The high level proposes the next keypose, as a change from the present, and the low level moves there. A keypose at a
*landmark*, such as an object or its goal, is given as that landmark and a small offset, which is far more precise.
"""

import torch
from torch import Tensor, nn

from deftly.features.windows import DemonstrationWindows
from deftly.policies.base import Observation
from deftly.policies.diffusion import DiffusionPolicy
from deftly.policies.high_level.base import HighLevel, ProposalModel, compute_subgoal_features
from deftly.policies.wrapper_configs import HierarchicalConfig
from deftly.randomness import sample_normal
from deftly.training.interfaces import Batch, LossOutput, sum_losses
from deftly.transforms.normalization import Moments, Normalizer
from deftly.transforms.state import StateTransform

KEYPOSE_DELTA = "label/keypose_delta"
"""In a training batch, the change from the present to the next keypose, ``(B, subgoal_dim)``."""
LANDMARK_RADIUS = 1.5
"""How near to a landmark a keypose must be to be at it, in widths of the --offsets features."""
ONE_HOT_SCALE = 3.0
INPUT_NOISE_STD = 0.2
"""On the high level's inputs, where it only has to choose a landmark."""


class KeyposeProposer(HighLevel):
    def __init__(self, config: HierarchicalConfig, low_level: DiffusionPolicy) -> None:
        super().__init__(config, low_level)
        base = config.base
        encoder = low_level.observation_encoder
        self.state_transform = StateTransform(base.features)
        self.delta_normalizer = Normalizer(len(self.spec.subgoal))
        input_dim = base.horizons.n_obs * self.state_transform.feature_dim + encoder.output_dim
        self.proposal_model = ProposalModel(config, input_dim, base.network.width, base.network.depth)
        # The subgoal replaces the instruction and the goal image.
        self.shared_dim = low_level.feature_dim - encoder.instruction_dim
        self.conditioning_dim = self.shared_dim + 2 * len(self.spec.subgoal)
        self.radius = max((offset.width for offset in base.features.offsets or ()), default=0.0) * LANDMARK_RADIUS

    def fit_statistics(self, low_level: DiffusionPolicy, dataset: DemonstrationWindows) -> None:
        self.state_transform.fit(low_level.get_states(batch)[:, -1] for batch in dataset.iterate_batches())
        moments = Moments.from_batches(batch[KEYPOSE_DELTA] for batch in dataset.iterate_batches())
        min_scale = moments.std.amax().expand_as(moments.std) / 100
        self.delta_normalizer.fit(moments._replace(mean=0 * moments.mean), min_scale)

    def _build_inputs(
        self, states: Tensor, sensor_features: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        features = self.state_transform(states)
        if generator is not None:
            features = self.state_transform.augment_features(features, generator)
            if self.spec.landmarks:
                noise = sample_normal(generator, len(states), 1, self.state_transform.feature_dim)
                features = features + INPUT_NOISE_STD * noise.to(features)
        return torch.cat([features.flatten(1), sensor_features], 1)

    def _get_landmarks(self, states: Tensor) -> tuple[Tensor, list[int]]:
        """Return each landmark relative to the first, ``(B, K, size)``, and the first's indices in a subgoal."""
        landmarks = self.spec.landmarks
        points = torch.stack([states[:, -1, list(columns)] for columns in landmarks], 1)
        return points - points[:, :1], [self.spec.subgoal.index(column) for column in landmarks[0]]

    def encode_proposal(self, delta: Tensor, states: Tensor) -> Tensor:
        """Return the normalized change, a one-hot landmark (the first stands for none), and the offset from it."""
        if not self.spec.landmarks:
            return self.delta_normalizer(delta)
        points, indices = self._get_landmarks(states)
        offsets = (delta[:, None, indices] - points) / self.radius
        distances = torch.cat([torch.ones_like(delta[:, :1]), offsets[:, 1:].norm(dim=2)], 1)
        one_hot = nn.functional.one_hot(distances.argmin(1), len(self.spec.landmarks))
        offset = (one_hot[..., None] * offsets)[:, 1:].sum(1)
        return torch.cat([self.delta_normalizer(delta), ONE_HOT_SCALE * one_hot, offset], 1)

    def decode_proposal(self, proposal: Tensor, states: Tensor) -> Tensor:
        """Return the normalized change that `proposal` stands for."""
        if not (landmarks := self.spec.landmarks):
            return proposal
        delta, logits, offset = proposal.split([len(self.spec.subgoal), len(landmarks), len(landmarks[0])], 1)
        points, indices = self._get_landmarks(states)
        selected = logits.argmax(1, keepdim=True)
        target = points.gather(1, selected[..., None].expand(-1, 1, len(indices)))[:, 0] + self.radius * offset.clamp(
            -1, 1
        )
        scatter = torch.eye(delta.shape[1], device=delta.device)[indices]
        return torch.where((selected > 0) & (scatter.sum(0) > 0), self.delta_normalizer(target @ scatter), delta)

    def compute_loss(self, low_level: DiffusionPolicy, batch: Batch, generator: torch.Generator) -> LossOutput:
        targets, features = low_level.prepare_batch(batch, generator)
        states = low_level.get_states(batch)
        subgoal = compute_subgoal_features(self.delta_normalizer(batch[KEYPOSE_DELTA]), generator)
        conditioning = torch.cat([features[:, : self.shared_dim], subgoal], 1)
        inputs = self._build_inputs(states, features[:, low_level.state_feature_dim :], generator)
        proposals = self.encode_proposal(batch[KEYPOSE_DELTA], states)
        return sum_losses(
            low_level_loss=low_level.compute_denoising_loss(targets, conditioning, generator),
            high_level_loss=self.proposal_model.compute_loss(
                proposals, inputs, generator, low_level.features.noise_samples
            ),
        )

    def sample_conditioning(self, low_level: DiffusionPolicy, observation: Observation, noise: Tensor) -> Tensor:
        features = low_level.compute_features(observation)
        states = low_level.get_states(observation)
        inputs = self._build_inputs(states, features[:, low_level.state_feature_dim :])
        delta = self.decode_proposal(self.proposal_model.sample(low_level.solver, inputs, noise), states)
        return torch.cat([features[:, : self.shared_dim], compute_subgoal_features(delta)], 1)
