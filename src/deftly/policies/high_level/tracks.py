"""Planning in image space, as in UniPi (Du et al. 2023) and AVDC (Ko et al. 2024), with point tracks for frames.

The high level learns from videos alone how a grid of points will move. The low level is an inverse dynamics model: from
those tracks and the vectors, but no image, it gives the actions. Only it needs demonstrations.
"""

import torch
from torch import Tensor

from deftly.data.dataset import ACTION
from deftly.features.windows import DemonstrationWindows
from deftly.policies.base import Observation
from deftly.policies.diffusion import DiffusionPolicy, PolicyInputs
from deftly.policies.high_level.base import HighLevel, ProposalModel, compute_subgoal_features
from deftly.policies.high_level.point_tracking import GRID_SIZE, build_grid
from deftly.policies.wrapper_configs import HierarchicalConfig
from deftly.training.interfaces import Batch, LossOutput, sum_losses
from deftly.transforms.normalization import Moments, Normalizer
from deftly.transforms.precision import disable_autocast

TRACKS = "label/tracks"
VIDEO_TRACKS = "label/video_tracks"
"""In a training batch: the tracks of each demonstration window, and of the video frame that its sensors show."""
TRACK_STEPS = 2
"""How many steps of the horizon a track gives."""
TRACK_DIM = GRID_SIZE**2 * TRACK_STEPS * 2
"""Of one camera."""
MOMENT_DIM = 3 * TRACK_STEPS * 2
CODE_DIM = MOMENT_DIM + 20


class TrackPredictor(HighLevel):
    """Diffuses a low-dimensional code of the tracks.

    Tracks repeat one motion at so many points that noise hardly hides it, so that a denoiser of the tracks themselves
    would learn little from the image.
    """

    basis: Tensor
    components: Tensor
    decoder: Tensor

    def __init__(self, config: HierarchicalConfig, low_level: DiffusionPolicy) -> None:
        super().__init__(config, low_level)
        network = config.base.network
        self.proposal_model = ProposalModel(
            config, low_level.observation_encoder.output_dim, network.width, network.depth
        )
        points = build_grid().flatten(0, 1)
        camera_count = self.spec.size // CODE_DIM
        self.register_buffer("basis", torch.cat([torch.ones(len(points), 1), points], 1).T, persistent=False)
        self.register_buffer(
            "components", torch.zeros(camera_count * TRACK_DIM, camera_count * (CODE_DIM - MOMENT_DIM))
        )
        self.register_buffer("decoder", torch.zeros(camera_count * CODE_DIM, camera_count * TRACK_DIM))
        self.moment_normalizer = Normalizer(camera_count * MOMENT_DIM)
        self.conditioning_dim = low_level.state_feature_dim + 2 * camera_count * MOMENT_DIM

    def _compute_moments(self, tracks: Tensor) -> Tensor:
        """Return the sum of the points' motions, and its slopes across the image.

        These hardly depend on where the hand is, so that a few demonstrations are enough to invert them.
        """
        return (self.basis @ tracks.unflatten(1, (-1, GRID_SIZE**2, TRACK_STEPS * 2))).flatten(1)

    def _encode_tracks(self, tracks: Tensor) -> Tensor:
        """Return the moments, and then the principal components."""
        with disable_autocast(tracks):
            return torch.cat([self.moment_normalizer(self._compute_moments(tracks)), tracks @ self.components], 1)

    def fit_statistics(self, low_level: DiffusionPolicy, dataset: DemonstrationWindows) -> None:
        tracks = dataset.tracks  # type: ignore[attr-defined]
        self.moment_normalizer.fit(Moments.from_batches([self._compute_moments(tracks)]))
        eigenvalues, axes = torch.linalg.eigh((tracks.T @ tracks).double() / len(tracks))
        self.components.copy_(axes[:, -self.components.shape[1] :] / eigenvalues[-1].sqrt().clamp(min=1e-6))
        self.decoder.copy_(torch.linalg.pinv(self._encode_tracks(tracks), rtol=1e-4) @ tracks)

    def _build_conditioning(
        self, low_level: DiffusionPolicy, states: Tensor, code: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        state_features = low_level.encode_states(states, generator)
        return torch.cat(
            [state_features, compute_subgoal_features(code[:, : len(self.moment_normalizer.mean)], generator)], 1
        )

    def compute_loss(self, low_level: DiffusionPolicy, batch: Batch, generator: torch.Generator) -> LossOutput:
        inputs = low_level.prepare_inputs(batch)
        image_features = low_level.observation_encoder(inputs.frames, inputs.states[:, -1:], generator)
        conditioning = self._build_conditioning(low_level, inputs.states, self._encode_tracks(batch[TRACKS]), generator)
        code = self._encode_tracks(batch[VIDEO_TRACKS])
        targets = low_level.encode_targets(batch[ACTION], inputs.state)
        return sum_losses(
            high_level_loss=self.proposal_model.compute_loss(
                code, image_features, generator, low_level.features.noise_samples
            ),
            low_level_loss=low_level.compute_denoising_loss(targets, conditioning, generator),
        )

    def _sample_code(self, low_level: DiffusionPolicy, inputs: PolicyInputs, noise: Tensor) -> Tensor:
        image_features = low_level.observation_encoder(inputs.frames, inputs.states[:, -1:])
        return self.proposal_model.sample(low_level.solver, image_features, noise)

    def predict_tracks(self, low_level: DiffusionPolicy, observation: Observation, noise: Tensor) -> Tensor:
        """Return tracks ``(B, camera_count · TRACK_DIM)``."""
        return self._sample_code(low_level, low_level.prepare_inputs(observation), noise) @ self.decoder

    def sample_conditioning(self, low_level: DiffusionPolicy, observation: Observation, noise: Tensor) -> Tensor:
        inputs = low_level.prepare_inputs(observation)
        return self._build_conditioning(low_level, inputs.states, self._sample_code(low_level, inputs, noise))
