"""Configs of the policies that wrap one other policy. Needs no torch."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from deftly.errors import require
from deftly.policies.config import DiffusionPolicyConfig, PolicyConfig, WrapperConfig
from deftly.specs import PolicySpec
from deftly.transforms.feature_spec import Columns

if TYPE_CHECKING:
    from deftly.policies.base import PolicyModel

MAX_SKILL_SEQUENCES = 4096
HierarchyKind = Literal["keyposes", "skills", "tracks"]


@dataclass(frozen=True)
class DiffuserConfig(WrapperConfig[DiffusionPolicyConfig]):
    """Generates actions and states together, guided by a value model."""

    value_weight: float

    def __post_init__(self) -> None:
        _validate_planner(self.base)

    def get_spec(self) -> PolicySpec:
        return replace(self.base.get_spec(), noise_size=self.base.features.generated_dim + self.base.features.state_dim)

    def build_module(self) -> "PolicyModel":
        from deftly.policies.diffuser import DiffuserPolicy

        return DiffuserPolicy(self)


@dataclass(frozen=True)
class DecisionDiffuserConfig(WrapperConfig[DiffusionPolicyConfig]):
    """Generates states, conditioned on a return, and gets the actions from inverse dynamics."""

    has_action_denoiser = False

    def __post_init__(self) -> None:
        _validate_planner(self.base)

    def get_spec(self) -> PolicySpec:
        return replace(self.base.get_spec(), noise_size=self.base.features.state_dim)

    def build_module(self) -> "PolicyModel":
        from deftly.policies.decision_diffuser import DecisionDiffuserPolicy

        return DecisionDiffuserPolicy(self)


def _validate_planner(base: DiffusionPolicyConfig) -> None:
    base.validate_deterministic(base.algorithm or "A planner")
    require(not base.features.sensors, f"{base.algorithm} plans in vectors, and takes no other sensor.")


@dataclass(frozen=True)
class BestOfNConfig(WrapperConfig[PolicyConfig]):
    """Executes the candidate that a critic values most: a Q-function, or the value model of a Diffuser."""

    candidates: int
    has_fixed_execution = True

    def __post_init__(self) -> None:
        is_valid = isinstance(self.base, DiffusionPolicyConfig | DiffuserConfig) and self.candidates >= 1
        require(is_valid, "Best-of-N needs at least one candidate, from a diffusion policy or a Diffuser.")
        self.list_leaves()[0].validate_deterministic("Ranking candidates")

    def get_spec(self) -> PolicySpec:
        return replace(self.base.get_spec(), noise_draws=self.candidates)

    def build_module(self) -> "PolicyModel":
        from deftly.policies.best_of_n import BestOfNPolicy

        return BestOfNPolicy(self)


@dataclass(frozen=True)
class NoiseSteeringConfig(WrapperConfig[PolicyConfig]):
    """Shifts the noise of any policy, and adds a residual to its actions."""

    has_fixed_execution = True

    def build_module(self) -> "PolicyModel":
        from deftly.policies.noise_steering import NoiseSteeringPolicy

        return NoiseSteeringPolicy(self)


@dataclass(frozen=True)
class HighLevelSpec:
    """What the high level of a hierarchy proposes. Columns index the state."""

    kind: HierarchyKind
    size: int
    """The number of values in one proposal."""
    subgoal: Columns = ()
    goal: Columns = ()
    """The columns of the observation `goal`, which only the high level sees."""
    source: Columns = ()
    """The columns of the observation that `goal` is a later value of, if there is one."""
    landmarks: tuple[Columns, ...] = ()
    """The observed positions that a keypose may be at. The first is the one that it moves, and is part of it."""
    skill_count: int = 0
    skill_horizon: int = 0

    def __post_init__(self) -> None:
        require(
            self.skill_count**self.skill_horizon <= MAX_SKILL_SEQUENCES,
            f"{self.skill_count} skills make over {MAX_SKILL_SEQUENCES:,} sequences of {self.skill_horizon}. "
            "Lower --skill-horizon or --skills.",
        )


@dataclass(frozen=True)
class HierarchicalConfig(WrapperConfig[DiffusionPolicyConfig]):
    """A high level proposes a subgoal, and `base` is conditioned on it."""

    high_level: HighLevelSpec

    def __post_init__(self) -> None:
        self.base.validate_deterministic("A hierarchy")
        require(not self.base.diffusion.condition_dropout, "A hierarchy takes no --condition-dropout.")

    def get_spec(self) -> PolicySpec:
        """The high level's noise fills extra channels."""
        extra_channels = math.ceil(self.high_level.size / self.base.horizons.horizon)
        return replace(self.base.get_spec(), noise_size=self.base.features.generated_dim + extra_channels)

    def build_module(self) -> "PolicyModel":
        from deftly.policies.hierarchical import HierarchicalPolicy

        return HierarchicalPolicy(self)
