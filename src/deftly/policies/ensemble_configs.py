"""Configs of the policies that have several members. Needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from deftly.data.selectors import Selector
from deftly.errors import require
from deftly.policies.config import DiffusionPolicyConfig, PolicyConfig
from deftly.specs import PolicySpec
from deftly.transforms.feature_spec import FeatureSpec
from deftly.transforms.sensor_spec import SensorSpec

if TYPE_CHECKING:
    from deftly.policies.base import PolicyModel


def merge_features(members: Sequence[FeatureSpec], extra_sensors: Sequence[SensorSpec] = ()) -> FeatureSpec:
    """Return all that `members` observe. The first member's state columns keep their indices.

    Raises:
        InputError: If two members observe different things under one name.
    """
    vectors: dict[str, Selector] = {}
    sensors: dict[str, SensorSpec] = {}
    hint = "Rename one in training, with NAME=KEY[...]."
    for vector in (vector for member in members for vector in member.observations):
        first = vectors.setdefault(vector.name, vector)
        require(
            (vector.shape, vector.dims) == (first.shape, first.dims),
            f"The runs observe different things as {vector.name!r}: {first.shape} and {vector.shape}. {hint}",
        )
    for sensor in (*(sensor for member in members for sensor in member.sensors), *extra_sensors):
        other = sensors.setdefault(sensor.name, sensor)
        require(
            sensor.name not in vectors and (sensor.shape, sensor.modality.kind) == (other.shape, other.modality.kind),
            f"The runs observe different things as {sensor.name!r}. {hint}",
        )
        merged = max(other, sensor, key=lambda candidate: candidate.frames)
        if sensor.input_kind == "text":
            require(sensor.model == other.model, "The runs read text with different models.")
        elif (
            len(
                {
                    (each.preprocessed_shape, each.input_kind, each.model, each.bounds, each.intrinsics)
                    for each in (sensor, other)
                }
            )
            > 1
        ):
            merged = replace(merged, input_kind="raw", preprocessed_shape=merged.shape)  # each member preprocesses it
        sensors[sensor.name] = merged
    rate = next((member.rate for member in members if member.rate), None)
    return replace(members[0], observations=tuple(vectors.values()), sensors=tuple(sensors.values()), rate=rate)


@dataclass(frozen=True)
class MultiPolicyConfig(PolicyConfig):
    """A policy of several members, which have the same actions and horizon."""

    members: tuple[PolicyConfig, ...]

    def __post_init__(self) -> None:
        require(self.members, "A policy of several members needs at least one.")
        self.get_features()

    def get_children(self) -> tuple[PolicyConfig, ...]:
        return self.members

    def map_leaves(self, function: Callable[[Any], Any]) -> Self:
        return replace(self, members=tuple(member.map_leaves(function) for member in self.members))

    def get_features(self) -> FeatureSpec:
        return merge_features([member.get_features() for member in self.members])

    def get_spec(self) -> PolicySpec:
        features = self.get_features()
        specs = [member.get_spec() for member in self.members]
        return replace(
            specs[0],
            observations=features.observation_shapes,
            rate=features.rate,
            n_obs=max(spec.n_obs for spec in specs),
            n_executed=min(spec.n_executed for spec in specs),
            modalities={sensor.name: replace(sensor.modality, frames=sensor.frames) for sensor in features.sensors},
        )


@dataclass(frozen=True)
class EnsembleConfig(MultiPolicyConfig):
    """Denoises one chunk with the weighted mean of its members' scores."""

    weights: tuple[float, ...]

    @staticmethod
    def can_compose(members: Sequence[PolicyConfig]) -> bool:
        """Whether all `members` are Euclidean score models of one process, so that their estimates have a mean."""
        processes = set()
        for member in members:
            geometry = member.get_features().action_geometry
            if not isinstance(member, DiffusionPolicyConfig) or not member.has_score:
                return False
            if geometry.angles or geometry.rotations:
                return False
            processes.add(member.diffusion.process)
        return len(processes) == 1

    def build_module(self) -> "PolicyModel":
        from deftly.policies.ensemble import EnsemblePolicy

        return EnsemblePolicy(self)


@dataclass(frozen=True)
class ConsensusConfig(MultiPolicyConfig):
    """Samples candidates from every member, and executes the one that all of them find likeliest."""

    weights: tuple[float, ...]
    candidates: int = 8
    """For each member."""

    def get_spec(self) -> PolicySpec:
        """All members share one noise tensor, which is as large as the largest of theirs on every axis."""
        specs = [member.get_spec() for member in self.members]
        return replace(
            super().get_spec(),
            noise_draws=self.candidates * max(spec.noise_draws or 1 for spec in specs),
            noise_size=max(spec.noise_shape(1)[-1] for spec in specs),
            past_action_count=max(spec.past_action_count for spec in specs),
        )

    def build_module(self) -> "PolicyModel":
        from deftly.policies.consensus import ConsensusPolicy

        return ConsensusPolicy(self)


@dataclass(frozen=True)
class TaskRouterConfig(MultiPolicyConfig):
    """Acts with the member that knows the instruction most similar to the observed one."""

    instructions: tuple[tuple[str, ...], ...]
    """For each member."""
    lora_ranks: tuple[int | None, ...]
    """For each member, the rank of its change to the first member's backbone; or None if it has its own."""
    text_sensor: SensorSpec

    def get_features(self) -> FeatureSpec:
        return merge_features([member.get_features() for member in self.members], [self.text_sensor])

    def build_module(self) -> "PolicyModel":
        from deftly.policies.task_router import TaskRouterPolicy

        return TaskRouterPolicy(self)
