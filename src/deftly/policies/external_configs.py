"""Configs of the policies that deftly did not train: exported files and LeRobot checkpoints. Needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from deftly.data.dataset import ACTION
from deftly.data.selectors import Selector
from deftly.errors import require
from deftly.policies.config import PolicyConfig
from deftly.policies.lerobot.checkpoint import Checkpoint
from deftly.specs import PolicySpec
from deftly.transforms.feature_spec import FeatureSpec, Geometry, Rotation
from deftly.transforms.sensor_spec import SensorSpec
from deftly_runtime.dataset_statistics import DatasetStatistics
from deftly_runtime.metadata import decode_metadata, encode_metadata
from deftly_runtime.rotations import PERIODS

if TYPE_CHECKING:
    from deftly.policies.base import PolicyModel

MAX_COMPILED_STEPS = 25
"""Of a LeRobot checkpoint. onnxruntime prepares its weights anew for each step, which would take minutes."""


def infer_features(spec: PolicySpec, statistics: DatasetStatistics | None) -> FeatureSpec:
    """Return the features of a policy that reads each observation whole, from the dataset key of the same name."""
    vectors = [Selector(name, name, shape) for name, shape in spec.observations.items() if name not in spec.modalities]
    sensors = [
        SensorSpec(
            name,
            name,
            spec.observations[name],
            modality,
            "text" if modality.kind == "text" else "raw",
            preprocessed_shape=spec.observations[name],
            frames=modality.frames or spec.n_obs,
        )
        for name, modality in spec.modalities.items()
    ]
    columns = [(selector.name, index) for selector in vectors for index in selector.indices]
    action_dim = len(spec.actions)
    sources = statistics.measured_by if statistics else [None] * action_dim
    rotation_dims = statistics.rotation_dims if statistics else []
    geometry = Geometry(
        angles=tuple(dims[0] for form, dims in rotation_dims if form in PERIODS),
        degrees=tuple(dims[0] for form, dims in rotation_dims if form == "degrees") or None,
        rotations=tuple(
            Rotation(tuple(dims), form.replace("quaternion", "xyzw"))
            for form, dims in rotation_dims
            if form not in PERIODS
        ),
    )
    return FeatureSpec(
        observations=tuple(vectors),
        action=Selector(ACTION, ACTION, (action_dim,)),
        actions=spec.actions,
        rate=spec.rate,
        state_geometry=Geometry(),
        action_geometry=geometry,
        frame=None,
        relative_state_indices=(None,) * action_dim,
        measured_state_indices=tuple(
            None if source is None else columns.index((source[0], source[1])) for source in sources
        ),
        history_dropout=0.0,
        sensors=tuple(sensors),
        kinds_declared=True,
    )


@dataclass(frozen=True)
class ExternalPolicyConfig(PolicyConfig):
    """A leaf whose definition is a file or a directory. A run that contains one keeps a copy under ``sources/``."""

    name: str
    """Of that copy."""
    features: FeatureSpec
    metadata: dict[str, Any]
    """As in an exported file, with a format version of its own."""
    path: Path = field(default=Path(), compare=False)
    """Where it is now. This is not stored."""

    def get_features(self) -> FeatureSpec:
        return self.features

    def get_spec(self) -> PolicySpec:
        return replace(decode_metadata(self.metadata)[0], actions=self.features.actions)

    def get_statistics(self) -> DatasetStatistics | None:
        return decode_metadata(self.metadata)[1]


@dataclass(frozen=True)
class ExportedPolicyConfig(ExternalPolicyConfig):
    """An ONNX file from `deftly export`: a fixed function from observations and noise to actions."""

    has_fixed_execution = True
    has_score = False
    has_action_denoiser = False

    def get_options(self) -> dict[str, Any]:
        return {"n_executed": self.get_spec().n_executed}

    def with_options(self, options: Mapping[str, Any]) -> Self:
        require(
            options.items() <= self.get_options().items(),
            f"How {self.path} samples was fixed when it was exported. Export it again to change that.",
        )
        return self

    def build_module(self) -> "PolicyModel":
        from deftly.policies.exported import ExportedPolicy

        return ExportedPolicy(self)


@dataclass(frozen=True)
class LeRobotPolicyConfig(ExternalPolicyConfig):
    """A `pretrained_model` directory of LeRobot's diffusion policy."""

    sampler: str = "ddim"
    sampling_steps: int = 10

    @classmethod
    def from_checkpoint(cls, path: Path, options: Mapping[str, Any]) -> Self:
        checkpoint = Checkpoint(path, **options)
        spec = checkpoint.build_spec()
        statistics = checkpoint.compute_statistics()
        metadata = json.loads(json.dumps(encode_metadata(spec, statistics)))
        sampler = checkpoint.config.noise_scheduler_type.lower()
        return cls(path.name, infer_features(spec, statistics), metadata, path, sampler, checkpoint.config.steps)

    @property
    def is_compilable(self) -> bool:
        return self.sampling_steps <= MAX_COMPILED_STEPS

    def get_options(self) -> dict[str, Any]:
        return {
            "sampler": self.sampler,
            "sampling_steps": self.sampling_steps,
            "n_executed": self.get_spec().n_executed,
        }

    def with_options(self, options: Mapping[str, Any]) -> Self:
        changed = self.from_checkpoint(self.path, self.get_options() | dict(options))
        return replace(changed, name=self.name, features=self.features)

    def build_module(self) -> "PolicyModel":
        from deftly.policies.lerobot.policy import LeRobotPolicy

        return LeRobotPolicy(self)
