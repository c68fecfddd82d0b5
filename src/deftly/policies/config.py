"""The stored description of a policy: a tree of configs, each of which builds one module. Needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

from deftly.diffusion.config import CURVED_SPACE_SAMPLERS, ModelConfig, SamplingConfig, SamplingPlan, resolve_sampling
from deftly.errors import require
from deftly.features.config import HorizonSpec
from deftly.models.backbones.config import NetworkSpec
from deftly.options import apply_options, validate_option_names
from deftly.registry import get_component_name
from deftly.specs import ActionDim, PolicySpec
from deftly.transforms.feature_spec import FeatureSpec

if TYPE_CHECKING:
    from deftly.policies.base import PolicyModel
    from deftly.policies.diffusion import DiffusionPolicy

POLICY_KIND = "policy"
INFERENCE_OPTIONS = ("n_executed", *(field.name for field in fields(SamplingConfig)))
"""The options that can change without retraining."""


class PolicyConfig(ABC):
    """A node of the tree. Wrappers have children; a leaf is one diffusion model, or a policy from outside."""

    @abstractmethod
    def get_features(self) -> FeatureSpec:
        """Return everything that the policy observes, and its actions."""

    @abstractmethod
    def get_spec(self) -> PolicySpec:
        """Return the shapes of its inputs and outputs."""

    @abstractmethod
    def build_module(self) -> "PolicyModel":
        """Return the module, with initial weights."""

    def get_children(self) -> tuple["PolicyConfig", ...]:
        return ()

    def map_leaves(self, function: Callable[[Any], Any]) -> Self:
        """Return the same tree, with `function` applied to each leaf."""
        return function(self)

    def list_leaves(self) -> list[Any]:
        return [leaf for child in self.get_children() for leaf in child.list_leaves()] or [self]

    @property
    def has_fixed_execution(self) -> bool:
        """Whether a network takes exactly `n_executed` actions, so that the option cannot change."""
        return any(child.has_fixed_execution for child in self.get_children())

    @property
    def has_score(self) -> bool:
        """Whether every denoiser gives the score of a Gaussian path, which gradient guidance needs."""
        return all(child.has_score for child in self.get_children())

    @property
    def has_action_denoiser(self) -> bool:
        """Whether actions pass through a denoiser, so that some can be held fixed and the rest inpainted."""
        return all(child.has_action_denoiser for child in self.get_children())

    @property
    def is_compilable(self) -> bool:
        """Whether a compiled graph pays. Otherwise the policy runs in eager torch."""
        return all(child.is_compilable for child in self.get_children())

    def get_options(self) -> dict[str, Any]:
        """Return the values of `INFERENCE_OPTIONS`, with defaults filled in. Of several members, the first's."""
        return self.get_children()[0].get_options() | {"n_executed": self.get_spec().n_executed}

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return the policy with some of `INFERENCE_OPTIONS` replaced in every leaf."""
        n_executed = self.get_spec().n_executed
        require(
            not self.has_fixed_execution or options.get("n_executed", n_executed) == n_executed,
            f"A network of this policy is built for {n_executed} executed actions, so n_executed is fixed.",
        )
        return self.map_leaves(lambda leaf: leaf.with_options(options))

    def with_actions(self, actions: tuple[ActionDim, ...]) -> Self:
        """Return the policy with `actions` as its declared action dimensions."""
        return self.map_leaves(
            lambda leaf: replace(leaf, features=replace(leaf.features, actions=actions, kinds_declared=True))
        )


@dataclass(frozen=True)
class DiffusionPolicyConfig(PolicyConfig):
    """One conditional diffusion model of action chunks."""

    features: FeatureSpec
    horizons: HorizonSpec
    network: NetworkSpec
    diffusion: ModelConfig
    sampling: SamplingConfig
    transforms: tuple[str, ...] = ()
    attends_to_tokens: bool = False
    """Whether the backbone is given the encoders' tokens, besides the context vector."""
    algorithm: str | None = None
    """The algorithm that trained it, unless that was behavior cloning."""

    def __post_init__(self) -> None:
        sampler = self.sampling_plan.sampler
        require(
            not (self.horizons.max_delay and self.features.uses_so3), "--max-delay cannot be used with --rotations so3."
        )
        if self.features.uses_so3:
            require(self.diffusion.process == "flow", "--rotations so3 needs the process 'flow'.")
            require(
                sampler in CURVED_SPACE_SAMPLERS,
                f"--rotations so3 takes the samplers {', '.join(CURVED_SPACE_SAMPLERS)}, not {sampler!r}.",
            )

    @property
    def sampling_plan(self) -> SamplingPlan:
        return resolve_sampling(self.sampling, self.diffusion)

    @property
    def has_score(self) -> bool:
        return self.diffusion.has_score and not self.features.uses_so3

    @property
    def is_compilable(self) -> bool:
        # A frozen vision model gains little from a graph, which would add hundreds of megabytes to the run.
        return not any(sensor.is_frozen for sensor in self.features.sensors)

    @property
    def has_custom_transforms(self) -> bool:
        """Whether a transform may change the units that the built-in normalization sees."""
        return any(get_component_name(specifier) not in ("spline", "waypoints") for specifier in self.transforms)

    def validate_deterministic(self, user: str) -> None:
        """Raise `InputError` unless a sample is a function of one Gaussian noise chunk, as `user` assumes."""
        is_gaussian = self.diffusion.process_spec.source == "gaussian" and not self.features.uses_so3
        require(
            is_gaussian and not self.sampling_plan.is_stochastic,
            f"{user} needs Gaussian noise, a deterministic sampler, and no SO(3).",
        )

    def get_features(self) -> FeatureSpec:
        return self.features

    def get_spec(self) -> PolicySpec:
        features = self.features
        plan = self.sampling_plan
        return PolicySpec(
            observations=features.observation_shapes,
            actions=features.actions,
            rate=features.rate,
            n_obs=self.horizons.n_obs,
            horizon=self.horizons.horizon,
            n_executed=self.horizons.n_executed,
            noise_draws=plan.steps + 1 if plan.is_stochastic else None,
            noise_size=features.generated_dim if features.action_geometry.rotations else None,
            modalities={sensor.name: replace(sensor.modality, frames=sensor.frames) for sensor in features.sensors},
        )

    def get_options(self) -> dict[str, Any]:
        plan = self.sampling_plan
        resolved = {
            "sampler": plan.sampler,
            "sampling_steps": plan.steps,
            "grid": plan.grid,
            "noise_scale": plan.noise_scale,
        }
        return asdict(self.sampling) | resolved | {"n_executed": self.horizons.n_executed}

    def with_options(self, options: Mapping[str, Any]) -> Self:
        validate_option_names(options, INFERENCE_OPTIONS)
        sampling_options = dict(options)
        horizons = apply_options(
            self.horizons, {"n_executed": sampling_options.pop("n_executed", self.horizons.n_executed)}
        )
        return replace(self, horizons=horizons, sampling=apply_options(self.sampling, sampling_options))

    def build_module(self) -> "DiffusionPolicy":
        from deftly.policies.diffusion import DiffusionPolicy

        return DiffusionPolicy(self)


@dataclass(frozen=True)
class WrapperConfig[B: PolicyConfig](PolicyConfig):
    """A policy around one other policy."""

    base: B

    def get_children(self) -> tuple[PolicyConfig, ...]:
        return (self.base,)

    def map_leaves(self, function: Callable[[Any], Any]) -> Self:
        return replace(self, base=self.base.map_leaves(function))

    def get_features(self) -> FeatureSpec:
        return self.base.get_features()

    def get_spec(self) -> PolicySpec:
        return self.base.get_spec()


@dataclass(frozen=True)
class ResolvedPolicyConfig:
    """The `model` of a policy's manifest."""

    policy: PolicyConfig
    notes: tuple[str, ...] = ()
    """What training inferred from the data, in words."""
    initial_state_hashes: tuple[str, ...] = ()
    """Of the training episodes, so that evaluation can show that its own initial states are new."""
    episode_hashes: tuple[str, ...] = ()
    """Of the whole training episodes, to tell held-out ones from them."""
    data_paths: tuple[str, ...] = ()
    """Of the training data. A relative path starts at the run directory."""
