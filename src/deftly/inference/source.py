"""Opens a run, an exported file or a LeRobot checkpoint behind one interface. Needs no torch until `load_model`."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from deftly.errors import DeftlyError, require
from deftly.files import StrPath, compute_file_digest, read_json, write_bytes
from deftly.inference.export_metadata import read_exported_config
from deftly.policies.config import POLICY_KIND, PolicyConfig, ResolvedPolicyConfig
from deftly.policies.external_configs import ExternalPolicyConfig, LeRobotPolicyConfig
from deftly.policies.lerobot.checkpoint import is_checkpoint
from deftly.policies.schema import POLICY_SCHEMA
from deftly.runs.directory import RunDirectory
from deftly.specs import ActionDim
from deftly_runtime.dataset_statistics import DatasetStatistics
from deftly_runtime.instructions import Instructions
from deftly_runtime.kinds import discard_inferred_kinds

if TYPE_CHECKING:
    from deftly.policies.base import PolicyModel


@dataclass(frozen=True)
class PolicySource:
    """A stored policy. Its files are only read."""

    path: Path
    config: ResolvedPolicyConfig
    run: RunDirectory | None = None
    """None for an exported file or a LeRobot checkpoint."""

    @property
    def policy(self) -> PolicyConfig:
        return self.config.policy

    def with_policy(self, policy: PolicyConfig) -> Self:
        """Return the same weights under `policy`, which may differ only in its inference options."""
        return replace(self, config=replace(self.config, policy=policy))

    def compute_digest(self) -> str:
        """Return a digest that identifies the weights."""
        return self.run.compute_weights_digest() if self.run else _compute_source_digest(self.path)

    def load_model(self, raw_inputs: bool = True) -> "PolicyModel":
        """Return the policy in torch, frozen and in evaluation mode.

        Args:
            raw_inputs: False skips the preprocessors, for callers that pass only cached frames.
        """
        from deftly.models.initialization import seed_initialization
        from deftly.runs.checkpoint import load_weights

        with seed_initialization(0):
            model = self.policy.build_module()
        if self.run is not None:
            load_weights(self.run.weights if self.run.is_finished else self.run.checkpoint, model)
        if raw_inputs or any(sensor.input_kind == "raw" for sensor in self.policy.get_features().sensors):
            model.load_preprocessors()
        return model.requires_grad_(False).eval()

    def load_statistics(self) -> DatasetStatistics | None:
        """Return the statistics of the training data. A run that does not record them gets them from that data."""
        if self.run is None:
            return self.policy.list_leaves()[0].get_statistics()
        if (path := self.run.dataset_statistics).exists():
            return DatasetStatistics.from_dict(read_json(path))
        # Imported here because the dataset readers would delay the start-up of every policy.
        from deftly.features.statistics import compute_dataset_statistics
        from deftly.inference.provenance import has_training_data, select_training_data

        if not has_training_data(self.run):  # it derives from a LeRobot checkpoint that has no statistics
            return None
        purpose = f"{self.path} has no {path.name}, which is computed from its"
        hint = "Repeat its train command, with the data's new path."
        demos = select_training_data(self.run, self.config, None, purpose, hint).demos
        return compute_dataset_statistics(demos, self.policy.get_features())

    def get_declared_actions(self) -> tuple[ActionDim, ...]:
        """Return the action dimensions, with the kind ``unknown`` unless an option, a name or the dataset states it.

        Release 0.1.0 also stored kinds that it had inferred from values, which a guard must not rely on.
        """
        features = self.policy.get_features()
        if features.kinds_declared or self.run is None:
            return features.actions
        from deftly.inference.provenance import get_data_options

        kinds = get_data_options(self.run).get("action_kinds")
        if kinds and "unknown" not in kinds:
            return features.actions
        may_be_inferred = [
            column is not None or dim not in features.non_rotation_dims
            for dim, column in enumerate(features.measured_state_indices)
        ]
        dims = discard_inferred_kinds(features.actions, may_be_inferred)
        if dims == features.actions or not self.config.data_paths:
            return dims
        from deftly.data.formats import open_dataset

        with suppress(DeftlyError, OSError, LookupError):  # the dataset has moved or changed
            data_dims = open_dataset([self.path / path for path in self.config.data_paths]).action_dims(
                features.action.key
            )
            triples = zip(dims, features.actions, (data_dims[index] for index in features.action.indices), strict=True)
            return tuple(stored if stored == declared else dim for dim, stored, declared in triples)
        return dims


def build_instructions(policy: PolicyConfig) -> Instructions:
    """Return the policy's text encoder, loaded now so that the first step does not wait for it."""
    sensor = policy.get_features().text_sensor
    if sensor is not None and sensor.model is not None:
        from deftly.models.encoders.preprocessor import build_text_encoder

        return Instructions(build_text_encoder([sensor]))
    leaves = [leaf for leaf in policy.list_leaves() if isinstance(leaf, ExternalPolicyConfig)]
    vectors = {text: vector for leaf in leaves for text, vector in leaf.metadata.get("instructions", {}).items()}
    return Instructions(known={text: np.array(vector, np.float32) for text, vector in vectors.items()})


def read_policy_config(run: RunDirectory) -> ResolvedPolicyConfig:
    manifest = run.read_manifest()
    require(manifest["kind"] == POLICY_KIND, f"{run.path} holds a {manifest['kind']}, not a policy.")
    return decode_policy_config(manifest["model"], run)


def decode_policy_config(model: Any, run: RunDirectory) -> ResolvedPolicyConfig:
    """Decode the `model` of the manifest of `run`."""

    def locate_source(leaf: Any) -> Any:
        if isinstance(leaf, ExternalPolicyConfig):
            return replace(leaf, path=run.sources / Path(leaf.name).name)
        return leaf

    config = POLICY_SCHEMA.decode(model, ResolvedPolicyConfig, f"{run.manifest} at model")
    return replace(config, policy=config.policy.map_leaves(locate_source))


def open_policy(path: StrPath, unfinished: bool = False, options: Mapping[str, Any] | None = None) -> PolicySource:
    """Open any policy that has weights to act with, and apply the inference `options`.

    Args:
        unfinished: Accept the last checkpoint of a run that has not finished.
    """
    path = Path(path).expanduser()
    options = options or {}
    if is_checkpoint(path):
        return PolicySource(path, ResolvedPolicyConfig(LeRobotPolicyConfig.from_checkpoint(path, options)))
    if path.is_file() and path.suffix == ".onnx":
        source = PolicySource(path, read_exported_config(path))
    else:
        run = RunDirectory(path)
        source = PolicySource(path, read_policy_config(run), run)
        hint = ", or use its last checkpoint with --unfinished." if run.checkpoint.exists() else "."
        require(
            run.is_finished or (unfinished and run.checkpoint.exists()),
            f"{path} has not finished training. Repeat its train command to resume it{hint}",
        )
    return source.with_policy(source.policy.with_options(options)) if options else source


def _list_source_files(path: Path) -> list[Path]:
    return (
        sorted(file for file in path.iterdir() if file.suffix in (".json", ".safetensors")) if path.is_dir() else [path]
    )


def _compute_source_digest(path: Path) -> str:
    return hashlib.sha256(json.dumps(list(map(compute_file_digest, _list_source_files(path)))).encode()).hexdigest()[
        :16
    ]


def name_external_sources(policy: PolicyConfig) -> PolicyConfig:
    """Return `policy` with each external leaf named by its content, as a run stores it."""

    def name_source(leaf: Any) -> Any:
        if isinstance(leaf, ExternalPolicyConfig):
            return replace(leaf, name=_compute_source_digest(leaf.path) + ".onnx" * leaf.path.is_file())
        return leaf

    return policy.map_leaves(name_source)


def copy_external_sources(policy: PolicyConfig, run: RunDirectory) -> None:
    """Copy the files of each external leaf into `run`, which then does not depend on the originals."""
    for leaf in policy.list_leaves():
        for file in _list_source_files(leaf.path) if isinstance(leaf, ExternalPolicyConfig) else ():
            target = run.sources / leaf.name / file.name if leaf.path.is_dir() else run.sources / leaf.name
            if not target.exists():
                write_bytes(target, file.read_bytes())
