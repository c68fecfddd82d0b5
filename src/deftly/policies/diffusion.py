"""The diffusion policy: transforms, encoders and one conditional diffusion model of action chunks."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deftly.data.dataset import ACTION
from deftly.diffusion.likelihood import compute_log_likelihood
from deftly.diffusion.model import DiffusionModel, get_output_dim
from deftly.diffusion.solver import Solver
from deftly.diffusion.solver_factory import build_solver
from deftly.diffusion.types import Context, Denoiser, map_context
from deftly.errors import require
from deftly.features.windows import DemonstrationWindows, concatenate_states, split_states
from deftly.geometry.spaces import SO3, Euclidean, Product, Space
from deftly.models.backbones.base import BackboneShape
from deftly.models.encoders.observation import ObservationEncoder
from deftly.models.encoders.preprocessor import ObservationPreprocessor
from deftly.models.layers import build_mlp
from deftly.policies.base import Observation, PolicyModel
from deftly.policies.config import DiffusionPolicyConfig
from deftly.policies.denoising import ActionCodec, DenoisingProblem, Guide
from deftly.policies.implicit_likelihood import compute_implicit_likelihood_loss
from deftly.policies.prefix_conditioning import PrefixEncoder
from deftly.registry import create_component
from deftly.training.interfaces import Batch
from deftly.transforms.actions import ActionTransform
from deftly.transforms.base import OffsetTransform
from deftly.transforms.config import TransformShape
from deftly.transforms.state import StateTransform

SENSOR_SAMPLE_COUNT = 256


class PolicyInputs(NamedTuple):
    """A batch of observations, preprocessed and transformed."""

    states: Tensor
    """``(B, n_obs, D)``."""
    frames: Batch
    """Each sensor's ``(B, frames, ...)``."""
    state: Tensor
    """The latest state before any transform, ``(B, 1, D)``, which actions are relative to."""


def _offset_contexts(context: Context, null_context: Context | None, offset: Tensor) -> tuple[Context, Context | None]:
    shifted_null_context = null_context and null_context._replace(vector=null_context.vector + offset)
    return context._replace(vector=context.vector + offset), shifted_null_context


class DiffusionPolicy(PolicyModel):
    """Observations become *features* ``(B, F)``, the features a *context*, and the context conditions the backbone.

    Args:
        sample_dim: The channels of a sample, if it holds something other than the actions.
    """

    config: DiffusionPolicyConfig
    is_replayable = True
    """As for an `Algorithm`."""

    def __init__(self, config: DiffusionPolicyConfig, sample_dim: int | None = None) -> None:
        super().__init__(config)
        features = self.features = config.features
        horizon = config.horizons.horizon
        width = self.width = config.network.width
        space: Space = Euclidean(sample_dim or features.generated_dim)
        if features.uses_so3:
            space = Product(
                Euclidean(len(features.non_rotation_dims)), *(SO3() for _ in features.action_geometry.rotations)
            )
        self.preprocessor = ObservationPreprocessor(features.sensors)
        self.state_transform = StateTransform(features)
        self.observation_encoder = ObservationEncoder(features.sensors, width if config.attends_to_tokens else None)
        self.action_transform = ActionTransform(features, horizon)
        self.state_feature_dim = config.horizons.n_obs * self.state_transform.feature_dim
        self.vector_dim = self.state_feature_dim + self.observation_encoder.output_dim
        self.token_count = self.observation_encoder.token_count
        self.context_encoder = build_mlp(self.vector_dim, 4 * width if features.sensors else width, width)
        output_dim = get_output_dim(space, config.diffusion)
        shape = BackboneShape(horizon, space.feature_dim, output_dim, width, config.network.depth, self.token_count > 0)
        backbone = create_component("backbone", config.network.backbone).build_module(shape)
        self.diffusion = DiffusionModel(backbone, space, config.diffusion, horizon, width)
        self.transforms = nn.ModuleList(
            create_component("transform", specifier).build_module(TransformShape(features, horizon))
            for specifier in config.transforms
        )
        max_delay = config.horizons.max_delay
        self.prefix_encoder = PrefixEncoder(max_delay, space.point_dim, width) if max_delay else None

    @cached_property
    def solver(self) -> Solver:
        return build_solver(self.config.diffusion, self.config.sampling, self.diffusion.space)

    @property
    def feature_dim(self) -> int:
        return self.vector_dim + self.token_count * self.width

    def get_backbone(self) -> nn.Module:
        return self.diffusion.backbone

    def list_tunable_modules(self) -> list[nn.Module]:
        return [self.context_encoder, self.diffusion]

    def optimize_for_inference(self) -> None:
        _ = self.solver  # built now, since tracing cannot build it

    def load_preprocessors(self) -> None:
        self.preprocessor.load_preprocessors()

    def fit_normalizers(self, dataset: DemonstrationWindows) -> None:
        """Fit the normalization of the states and the actions to the transformed `dataset`."""
        batches = map(self._transform_batch, dataset.iterate_batches())
        self.state_transform.fit(self.get_states(batch)[:, -1] for batch in batches)
        batches = map(self._transform_batch, dataset.iterate_batches())
        self.action_transform.fit((batch[ACTION], self.get_states(batch)[:, -1:]) for batch in batches)

    def fit_statistics(self, dataset: DemonstrationWindows) -> None:
        for transform in self._list_transforms():
            transform.fit_statistics(dataset)
        self.fit_normalizers(dataset)
        if self.features.sensors:
            inputs = self.prepare_inputs(dataset.sample_batch(SENSOR_SAMPLE_COUNT, torch.Generator().manual_seed(0)))
            if text := self.features.text_sensor:  # every instruction, however rare
                inputs.frames[text.name] = torch.from_numpy(dataset.streams[text.name].values)[:, None]
            self.observation_encoder.fit_statistics(inputs.frames, inputs.states[:, -1:])

    @torch.no_grad()
    def expand_normalization(self, observation: Observation) -> None:
        """Increase the state normalizer's scale to fit `observation`. The output near the data does not change."""
        vectors = {selector.name: observation[selector.name] for selector in self.features.observations}
        factors = self.state_transform.expand_normalization(self.get_states(self._transform_batch(vectors))[:, -1])
        self.context_encoder.get_parameter("0.weight")[:, : self.state_feature_dim] *= factors.repeat(self.spec.n_obs)

    def _list_transforms(self) -> list:
        return list(self.transforms)

    def _transform_batch(self, batch: Batch) -> Batch:
        for transform in self._list_transforms():
            batch = transform.transform_batch(batch)
        return batch

    def get_states(self, observation: Observation) -> Tensor:
        """Return the state ``(B, n_obs, D)``."""
        return concatenate_states(observation, self.features, self.spec.n_obs)

    def prepare_inputs(self, observation: Observation) -> PolicyInputs:
        states = self.get_states(observation)
        frames = self.preprocessor(observation)
        if not self.transforms:
            return PolicyInputs(states, frames, states[:, -1:])
        batch = self._transform_batch(split_states(states, self.features) | frames)
        return PolicyInputs(self.get_states(batch), {name: batch[name] for name in frames}, states[:, -1:])

    def encode_states(self, states: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return ``(B, state_feature_dim)``. With a generator, training's augmentation is applied."""
        features = self.state_transform(states)
        return (features if generator is None else self.state_transform.augment_features(features, generator)).flatten(
            1
        )

    def encode_inputs(self, inputs: PolicyInputs, generator: torch.Generator | None = None) -> Tensor:
        """Return the features ``(B, feature_dim)``. With a generator, training's augmentation is applied."""
        features = self.encode_states(inputs.states, generator)
        if not self.observation_encoder.output_dim:
            return features
        return torch.cat([features, self.observation_encoder(inputs.frames, inputs.states[:, -1:], generator)], 1)

    def compute_features(self, observation: Observation) -> Tensor:
        return self.encode_inputs(self.prepare_inputs(observation))

    def build_context(self, features: Tensor) -> Context:
        if not self.token_count:
            return Context(self.context_encoder(features))
        tokens = features[:, self.vector_dim :].unflatten(1, (self.token_count, self.width))
        return Context(self.context_encoder(features[:, : self.vector_dim]), tokens)

    def _build_null_context(self, features: Tensor, context: Context) -> Context | None:
        """Return the context without the instruction or the goal, if the policy has either."""
        if not (size := self.observation_encoder.instruction_dim):
            return None
        return context._replace(
            vector=self.context_encoder(nn.functional.pad(features[:, : self.vector_dim - size], (0, size)))
        )

    def _transform_state(self, state: Tensor, actions: Tensor | None = None) -> tuple[Tensor, Batch]:
        """Return `state` after the transforms, and the transformed batch, which has `actions` if they are given."""
        extra = {} if actions is None else {ACTION: actions}
        if not self.transforms:
            return state, extra
        batch = self._transform_batch(split_states(state, self.features) | extra)
        return self.get_states(batch) if self.features.observations else state, batch

    def encode_actions(self, actions: Tensor, state: Tensor) -> Tensor:
        """Normalize `actions` ``(B, horizon, A)``, given the latest `state` ``(B, 1, D)``."""
        transformed_state, batch = self._transform_state(state, actions)
        return self.action_transform.encode(batch[ACTION], transformed_state)

    def decode_actions(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Invert `encode_actions`, within the demonstrated range."""
        actions = self.action_transform.decode(self.project_chunk(chunk), self._transform_state(state)[0])
        for transform in reversed(self._list_transforms()):
            actions = transform.invert_actions(actions, split_states(state, self.features))
        return actions

    def project_chunk(self, chunk: Tensor) -> Tensor:
        """Apply each `OffsetTransform` to a normalized chunk."""
        for transform in self.transforms:
            if isinstance(transform, OffsetTransform):
                chunk = self.action_transform.map_offsets(chunk, transform.project_offsets)
        return chunk

    def build_codec(self, features: Tensor, state: Tensor) -> ActionCodec:
        encode, decode = (partial(function, state=state) for function in (self.encode_actions, self.decode_actions))
        return ActionCodec(encode, decode, self.diffusion.space)

    def build_denoiser(self, features: Tensor, guidance: float = 1.0) -> tuple[Denoiser, Context]:
        """Return the denoiser for `features`, and its context."""
        return self._build_prefixed_denoiser(features, guidance, None)

    def _build_prefixed_denoiser(
        self, features: Tensor, guidance: float, prefix_embedding: Tensor | None
    ) -> tuple[Denoiser, Context]:
        context = self.build_context(features)
        null_context = self._build_null_context(features, context) if guidance != 1 else None
        if prefix_embedding is not None:
            context, null_context = _offset_contexts(context, null_context, prefix_embedding)
        return self.diffusion.build_denoiser(context, guidance, null_context), context

    def build_problem(self, features: Tensor, state: Tensor, guides: Sequence[Guide] = ()) -> DenoisingProblem:
        guidance = self.config.sampling.guidance
        if self.prefix_encoder is not None and (
            prefixes := list(filter(None, (guide.get_prefix() for guide in guides)))
        ):
            actions, is_known = prefixes[-1]
            prefix_embedding = self.prefix_encoder(self.encode_actions(actions, state), is_known)
            denoiser, context = self._build_prefixed_denoiser(features, guidance, prefix_embedding)
        else:
            denoiser, context = self.build_denoiser(features, guidance)
        build_source = partial(self.diffusion.sample_source, context)
        return DenoisingProblem(denoiser, self.solver, self.build_codec(features, state), build_source)

    def condition_on(self, observation: Observation, guides: Sequence[Guide] = ()) -> DenoisingProblem:
        inputs = self.prepare_inputs(observation)
        return self.build_problem(self.encode_inputs(inputs), inputs.state, guides)

    def generate_actions(self, observation: Observation, noise: Tensor, guides: Sequence[Guide]) -> Tensor:
        return self.condition_on(observation, guides).sample_actions(noise, guides)

    def encode_targets(self, actions: Tensor, state: Tensor) -> Tensor:
        """Return the normalized chunks that the model learns to generate for `actions`."""
        return self.project_chunk(self.encode_actions(actions, state))

    def prepare_batch(self, batch: Batch, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the targets and the augmented features of a training batch."""
        inputs = self.prepare_inputs(batch)
        features = self.encode_inputs(inputs, generator)
        return self.encode_targets(batch[ACTION], inputs.state), features

    def compute_denoising_loss(self, targets: Tensor, features: Tensor, generator: torch.Generator) -> Tensor:
        context = self.build_context(features)
        null_context = self._build_null_context(features, context) if self.config.diffusion.condition_dropout else None
        if (count := self.features.noise_samples) > 1:

            def repeat_rows(tensor: Tensor) -> Tensor:
                return tensor.repeat(count, *[1] * (tensor.ndim - 1))

            targets = repeat_rows(targets)
            context = map_context(repeat_rows, context)
            null_context = null_context and map_context(repeat_rows, null_context)
        if self.prefix_encoder is not None:
            prefix_embedding = self.prefix_encoder.encode_random_prefix(targets, generator)
            context, null_context = _offset_contexts(context, null_context, prefix_embedding)
        return self.diffusion.compute_loss(targets, context, generator, null_context).mean()

    def compute_sample_loss(self, policy: PolicyModel, batch: Batch, generator: torch.Generator) -> Tensor:
        """Return the IMLE loss of `policy`, which is or wraps this one, in this one's normalized units."""
        normalize = partial(self.encode_actions, state=self.get_states(batch)[:, -1:])
        return compute_implicit_likelihood_loss(policy, normalize, batch, generator)

    def compute_imitation_loss(self, batch: Batch, generator: torch.Generator) -> Tensor:
        if self.config.diffusion.distilled:
            return self.compute_sample_loss(self, batch, generator)
        return self.compute_denoising_loss(*self.prepare_batch(batch, generator), generator)

    def compute_log_likelihood(self, observation: Observation, actions: Tensor, step_count: int) -> Tensor:
        config = self.config.diffusion
        prefix = "log_likelihood is not defined for this policy"
        require(config.has_score, f"{prefix}: {config.label} has no score, and so no probability-flow ODE.")
        require(
            not self.features.action_geometry.rotations,
            f"{prefix}: its rotations lie on a manifold, so they have no density in the action's coordinates.",
        )
        require(
            not self.config.has_custom_transforms, f"{prefix}: the Jacobian determinant of its transforms is unknown."
        )
        inputs = self.prepare_inputs(observation)
        denoiser, _ = self.build_denoiser(self.encode_inputs(inputs))
        start_time = self.diffusion.parameterization.get_start_time()
        targets = self.encode_actions(actions, inputs.state)
        normalized = compute_log_likelihood(denoiser, self.diffusion.process, targets, step_count, start=start_time)
        gain = self.action_transform.normalizer.gain
        return normalized + gain[gain > 0].log().sum()  # offsets and rotations preserve volume; scales do not
