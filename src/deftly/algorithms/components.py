"""The interface of training algorithms, and the built-in ones as components. Needs no torch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from deftly.errors import require
from deftly.policies.config import DiffusionPolicyConfig, PolicyConfig
from deftly.policies.wrapper_configs import BestOfNConfig, DecisionDiffuserConfig, DiffuserConfig
from deftly.registry import register_component

if TYPE_CHECKING:
    from deftly.training.interfaces import Algorithm


@dataclass(frozen=True)
class AlgorithmConfig:
    """The base class of a component of the kind ``algorithm``."""

    uses_rewards: ClassVar[bool] = False
    """Whether batches have the labels of `TransitionDataset`."""
    predicts_states: ClassVar[bool] = False
    """Whether those include the future states, in place of the next observation."""

    def configure_policy(self, base: DiffusionPolicyConfig) -> PolicyConfig:
        """Return the policy to train: `base`, or a wrapper around it."""
        return base

    def build_algorithm(self, policy: Any) -> "Algorithm":
        """Return the algorithm for the module that `configure_policy` describes."""
        raise NotImplementedError


@register_component("algorithm", "bc")
@dataclass(frozen=True)
class BehaviorCloningConfig(AlgorithmConfig):
    def build_algorithm(self, policy: Any) -> "Algorithm":
        from deftly.algorithms.behavior_cloning import BehaviorCloning

        return BehaviorCloning(policy)


@register_component("algorithm", "diffuser")
@dataclass(frozen=True)
class DiffuserAlgorithmConfig(AlgorithmConfig):
    uses_rewards = True
    predicts_states = True
    value_weight: float = 1.0
    candidates: int = 16

    def configure_policy(self, base: DiffusionPolicyConfig) -> PolicyConfig:
        return BestOfNConfig(DiffuserConfig(base, self.value_weight), self.candidates)

    def build_algorithm(self, policy: Any) -> "Algorithm":
        from deftly.algorithms.offline_rl.diffuser import Diffuser

        return Diffuser(policy)


@register_component("algorithm", "adapt-diffuser")
@dataclass(frozen=True)
class AdaptDiffuserConfig(DiffuserAlgorithmConfig):
    def build_algorithm(self, policy: Any) -> "Algorithm":
        from deftly.algorithms.offline_rl.adapt_diffuser import AdaptDiffuser

        return AdaptDiffuser(policy)


@register_component("algorithm", "decision-diffuser")
@dataclass(frozen=True)
class DecisionDiffuserAlgorithmConfig(AlgorithmConfig):
    uses_rewards = True
    predicts_states = True
    quantile: float = 0.95

    def configure_policy(self, base: DiffusionPolicyConfig) -> PolicyConfig:
        return DecisionDiffuserConfig(base)

    def build_algorithm(self, policy: Any) -> "Algorithm":
        from deftly.algorithms.offline_rl.decision_diffuser import DecisionDiffuser

        return DecisionDiffuser(policy, self.quantile)


@register_component("algorithm", "dql")
@dataclass(frozen=True)
class DQLConfig(AlgorithmConfig):
    uses_rewards = True
    value_weight: float = 1.0
    reconstruction: float = 0.0

    def configure_policy(self, base: DiffusionPolicyConfig) -> PolicyConfig:
        base.validate_deterministic("dql")
        return base

    def build_algorithm(self, policy: Any) -> "Algorithm":
        from deftly.algorithms.offline_rl.dql import DQL

        return DQL(policy, self.value_weight, self.reconstruction)


@register_component("algorithm", "idql")
@dataclass(frozen=True)
class IDQLConfig(AlgorithmConfig):
    uses_rewards = True
    candidates: int = 32
    expectile: float = 0.9

    def configure_policy(self, base: DiffusionPolicyConfig) -> PolicyConfig:
        base.validate_deterministic("idql")
        return BestOfNConfig(base, self.candidates)

    def build_algorithm(self, policy: Any) -> "Algorithm":
        from deftly.algorithms.offline_rl.idql import IDQL

        return IDQL(policy, self.expectile)


@register_component("algorithm", "fql")
@dataclass(frozen=True)
class FQLConfig(AlgorithmConfig):
    uses_rewards = True
    value_weight: float = 1.0

    def configure_policy(self, base: DiffusionPolicyConfig) -> PolicyConfig:
        require(base.diffusion.process == "flow", "fql needs the process 'flow'.")
        base.validate_deterministic("fql")
        return replace(base, diffusion=replace(base.diffusion, distilled="direct"))

    def build_algorithm(self, policy: Any) -> "Algorithm":
        from deftly.algorithms.offline_rl.fql import FQL

        return FQL(policy, self.value_weight)
