"""Every option of `deftly train`, `deftly distill` and `deftly finetune --data`. Needs no torch."""

from dataclasses import dataclass, fields
from typing import Literal

from deftly.algorithms.components import AlgorithmConfig
from deftly.diffusion.config import DISTILLATION_METHODS, DiffusionConfig, SamplingConfig, resolve_sampling
from deftly.errors import require, require_choice, require_range
from deftly.features.config import InputConfig
from deftly.models.backbones.config import NetworkConfig
from deftly.policies.wrapper_configs import HierarchyKind
from deftly.registry import create_component, get_component_class, get_component_name
from deftly.training.config import TrainingConfig
from deftly.transforms.config import TransformListConfig

DEFAULT_DISCOUNT = 0.99
PAUSES = "pauses"
_ALGORITHM_OPTION_RANGES = {
    "value_weight": (0, 100),
    "candidates": (1, 1024),
    "expectile": (0.5, 0.999),
    "quantile": (0, 1),
    "reconstruction": (0, 100),
}
_HIERARCHY_OPTIONS = {
    "keyposes": ("subgoal", "keyposes"),
    "skills": ("subgoal", "skills", "skill_horizon"),
    "tracks": ("videos",),
}


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class RewardConfig:
    """The training algorithm, and offline reinforcement learning. The recipe of an algorithm's name sets it up."""

    algorithm: str | None = None
    """diffuser, adapt-diffuser, decision-diffuser, dql, idql, fql, or a registered one. Default: behavior cloning."""
    reward: str | None = None
    """The feature that holds each action's reward. Default: the one that is so named."""
    terminal: str | None = None
    """The feature that flags terminal actions, or none. Default: the one that is so named."""
    discount: float | None = None
    """The discount factor per step. Default: 0.99."""
    value_weight: float | None = None
    """Weight of the value term relative to the behavior-cloning loss, in the diffusers, dql and fql. Default: 1.0."""
    candidates: int | None = None
    """How many samples the best is selected from, in idql (default 32) and the diffusers (16)."""
    expectile: float | None = None
    """Of idql's value function: from 0.5, the data's mean value, towards 1, its best. Default: 0.9."""
    quantile: float | None = None
    """The quantile of the episodes' returns that decision-diffuser is conditioned on. Default: 0.95."""
    reconstruction: float | None = None
    """The weight of dql's state reconstruction loss. Default: 0."""

    def __post_init__(self) -> None:
        if self.discount is not None:
            require_range("discount", self.discount, 0, 0.9999)
        self.create_algorithm()

    def create_algorithm(self) -> AlgorithmConfig:
        specifier = self.algorithm or "bc"
        component_class = get_component_class("algorithm", get_component_name(specifier))
        require(
            issubclass(component_class, AlgorithmConfig),
            f"The algorithm {specifier!r} must be a subclass of deftly.AlgorithmConfig.",
        )
        own_names = [field.name for field in fields(component_class)]
        reward_names = ["reward", "terminal", "discount"] * component_class.uses_rewards
        options = {name: value for name, value in vars(self).items() if value is not None and name != "algorithm"}
        for name, value in options.items():
            require(self.algorithm, f"{format_flag(name)} needs an --algorithm, such as idql.")
            require(name in (*own_names, *reward_names), f"{specifier} has no option {format_flag(name)}.")
            if name in _ALGORITHM_OPTION_RANGES:
                require_range(name, value, *_ALGORITHM_OPTION_RANGES[name])
        return create_component(
            "algorithm", specifier, **{name: options[name] for name in own_names if name in options}
        )


@dataclass(frozen=True)
class HierarchyConfig:
    """Hierarchical policies for long tasks: a high level proposes a subgoal, and a low level reaches it."""

    hierarchy: HierarchyKind | None = None
    """What the high level proposes: the next keypose; the next skill of a sequence that leads to `goal`; or tracks
    of points in the images."""
    subgoal: tuple[str, ...] = ()
    """The observed parts that a keypose holds, such as the hand; or that skills change, such as the objects."""
    keyposes: tuple[str, ...] = ()
    """Parts, such as a gripper, that mark a keypose as they cross the middle of their range; and pauses, for where
    the subgoal stands still. Default: pauses, and every discrete action."""
    skills: int | None = None
    """How many skills to discover. Default: one for each set of parts that often change together."""
    skill_horizon: int | None = None
    """How many skills to look ahead. Default: 3."""
    videos: tuple[str, ...] = ()
    """For tracks: more episodes, which need no actions. A dataset, or a directory with one video of each."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds = [kind for kind, options in _HIERARCHY_OPTIONS.items() if name in options]
            is_valid = value in (None, ()) or not kinds or self.hierarchy in kinds
            require(is_valid, f"{format_flag(name)} goes with --hierarchy {' or '.join(kinds)}.")
        for name, maximum in {"skills": 32, "skill_horizon": 8}.items():
            require_range(name, 1 if (value := getattr(self, name)) is None else value, 1, maximum)


@dataclass(frozen=True)
class TrainConfig(InputConfig):
    """Every option of `deftly train`, in groups. A recipe is one of these."""

    preprocessing: TransformListConfig = TransformListConfig()
    network: NetworkConfig = NetworkConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    sampling: SamplingConfig = SamplingConfig()
    training: TrainingConfig = TrainingConfig()
    offline_rl: RewardConfig = RewardConfig()
    high_level: HierarchyConfig = HierarchyConfig()

    def __post_init__(self) -> None:
        resolve_sampling(self.sampling, self.diffusion)
        self.resolve_transforms()
        is_cloning = not (self.high_level.hierarchy or self.offline_rl.create_algorithm().uses_rewards)
        cloning_options = {"max_delay": self.horizons.max_delay, "trim_idle": self.split.trim_idle}
        for name, value in (cloning_options | {"data_weights": self.split.data_weights}).items():
            require(is_cloning or not value, f"{format_flag(name)} cannot be used with --hierarchy or with rewards.")
        require(
            not (self.offline_rl.algorithm and self.high_level.hierarchy), "Give --algorithm or --hierarchy, not both."
        )

    def resolve_transforms(self) -> tuple[str, ...]:
        horizons = self.horizons.resolve_horizons()
        return self.preprocessing.resolve_transforms(horizons.horizon, horizons.n_executed)


@dataclass(frozen=True)
class DistillationConfig:
    """How the student learns."""

    method: str = DISTILLATION_METHODS[0]
    """direct, progressive or consistency. The last two need a single diffusion model with a score."""
    teacher_samples: int | None = None
    """For a teacher that is not a single diffusion model, how many of its chunks to learn from. Default: 30,000, or
    4,000 if it has cameras or is a LeRobot checkpoint."""

    def __post_init__(self) -> None:
        require_choice("method", self.method, DISTILLATION_METHODS)
        require_range("teacher_samples", 1 if self.teacher_samples is None else self.teacher_samples, 1, 10_000_000)


@dataclass(frozen=True)
class DistillConfig:
    """Every option of `deftly distill`."""

    distillation: DistillationConfig = DistillationConfig()
    training: TrainingConfig = TrainingConfig(steps=4000, learning_rate=5e-3, weight_decay=0.01)


@dataclass(frozen=True)
class AdaptationConfig:
    """How the policy learns from new demonstrations."""

    method: Literal["auto", "adapter", "full"] = "auto"
    """adapter adds a task by LoRA, and forgets nothing. full updates the policy's own weights, for more demonstrations
    of a known task. auto takes adapter if the policy knows none of the data's instructions,
    except for corrections."""
    rank: int = 16
    """The LoRA rank of an adapter."""
    instruction: str | None = None
    """What the data shows, in place of its own text."""
    existing_instructions: tuple[str, ...] = ()
    """Instructions for what the policy can do already, if it records none."""
    new_data_fraction: float | None = None
    """With full, the fraction of each batch from the new data; the rest is from the run's training data. Default: 0.5
    for corrections, which have the feature `intervention`, and otherwise 1."""
    old_data: tuple[str, ...] = ()
    """The run's training data, if it has moved."""

    def __post_init__(self) -> None:
        require_range("rank", self.rank, 1, 256)
        if self.new_data_fraction is not None:
            require_range("new_data_fraction", self.new_data_fraction, 0.01, 1)


@dataclass(frozen=True)
class ContinualConfig:
    """Every option of `deftly finetune --data`. An adapter takes 1500 steps by default, and full at most that."""

    adaptation: AdaptationConfig = AdaptationConfig()
    training: TrainingConfig = TrainingConfig()
