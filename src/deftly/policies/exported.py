"""An exported ONNX file as a `PolicyModel`, so that other policies can wrap it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deftly.errors import InputError
from deftly.geometry.spaces import Euclidean
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.denoising import ActionCodec, Guide, correct_actions
from deftly.policies.external_configs import ExportedPolicyConfig
from deftly.policies.guides import PrefixGuide
from deftly.tracing.graph import EmbeddedGraph
from deftly.training.interfaces import Batch
from deftly_runtime.policy import NOISE, PREFIX, PREFIX_MASK

THUMBNAIL_SIZE = 8


class ExportedPolicy(PolicyModel):
    """Guides can shift its noise and correct its output, but it exposes no denoiser and no gradient."""

    no_density_reason = "an exported graph maps noise to actions, and exposes neither a score nor an inverse"
    low: Tensor
    high: Tensor

    def __init__(self, config: ExportedPolicyConfig) -> None:
        super().__init__(config)
        self.graph = EmbeddedGraph(config.path.read_bytes(), self.spec.chunk_shape(1)[1:])
        self.statistics = config.get_statistics()
        bounds = (self.statistics.low, self.statistics.high) if self.statistics else ([-1.0], [1.0])
        self.register_buffer("low", torch.tensor(bounds[0]), persistent=False)
        self.register_buffer("high", torch.tensor(bounds[1]), persistent=False)
        example = {name: torch.zeros(1, 1, *shape) for name, shape in self.spec.observations.items()}
        self._feature_dim = self.compute_features(example).shape[1]

    @property
    def feature_dim(self) -> int:
        return self._feature_dim

    def compute_features(self, observation: Observation) -> Tensor:
        """Return the latest vectors, scaled by their training range, and a thumbnail of each image."""
        features = []
        for name, shape in self.spec.observations.items():
            frame = observation[name][:, -1].float()
            modality = self.spec.modalities.get(name)
            if self.statistics and name in self.statistics.vectors:
                low, high = (frame.new_tensor(getattr(self.statistics.vectors[name], side)) for side in ("low", "high"))
                frame = (2 * frame.flatten(1) - low - high) * torch.where(high > low, 2 / (high - low), 0)
            elif modality and modality.kind == "image":
                frame = frame[:, :: max(shape[0] // THUMBNAIL_SIZE, 1), :: max(shape[1] // THUMBNAIL_SIZE, 1)] / 64 - 2
            elif modality and modality.kind != "text":
                frame = frame.flatten(1)[:, :1] * 0  # depth and points have no normalization outside the graph
            features.append(frame.flatten(1).nan_to_num().clamp(-10, 10))
        return torch.cat(features, 1)

    def get_backbone(self) -> None:
        return None

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        scale = ((self.high - self.low) / 4).clamp(min=1e-12)
        space = Euclidean(len(self.spec.actions))
        codec = ActionCodec(
            lambda actions: actions / scale, lambda chunk: chunk * scale, space, False, self.spec.past_action_count
        )
        for guide in guides:
            noise = guide.shift_source(noise, codec)
        inputs = {NOISE: noise}
        for name in self.spec.observations:
            history = observation[name][:, -self.spec.n_obs :]
            padding = [history[:, :1]] * (self.spec.n_obs - history.shape[1])  # a dataset omits frames that it ignores
            inputs[name] = torch.cat([*padding, history], 1)
        if PREFIX in self.graph.input_names:  # it inpaints a prefix itself, which is smoother than a cross-fade
            zeros = noise.new_zeros(noise.shape[-3], *self.spec.chunk_shape(1)[1:])
            prefix = next(
                (guide for guide in guides if isinstance(guide, PrefixGuide)), PrefixGuide(zeros, zeros[..., 0])
            )
            inputs |= {PREFIX: prefix.actions, PREFIX_MASK: prefix.weights}
            guides = [] if len(guides) == 1 and guides[0] is prefix else guides
        return correct_actions(self.graph(inputs, noise.shape[-3]), codec, guides)

    def compute_imitation_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        raise InputError("An exported graph has no gradient with respect to its weights, so it has no loss to train.")
