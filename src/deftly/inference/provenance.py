"""Finds again the data that a run was trained on. Needs no torch."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deftly.data.dataset import Dataset
from deftly.data.formats import DataSource, open_dataset
from deftly.devices import get_usable_core_count
from deftly.errors import require
from deftly.features.compatibility import validate_dataset_schema
from deftly.features.config import InputConfig
from deftly.features.demonstrations import Demonstrations, read_demonstrations, select_demonstrations, split_episodes
from deftly.features.sensors import compute_sensor_digest
from deftly.files import compute_file_digest
from deftly.options import apply_options, flatten_options
from deftly.policies.config import POLICY_KIND, PolicyConfig, ResolvedPolicyConfig
from deftly.policies.schema import POLICY_SCHEMA
from deftly.runs.directory import RunDirectory
from deftly.runs.manifest import DATA_OPTIONS, FINGERPRINT, find_differences
from deftly.transforms.feature_spec import FeatureSpec
from deftly.transforms.sensor_spec import SensorSpec


def compute_data_identity(demos: Demonstrations, sensors: Sequence[SensorSpec]) -> dict[str, Any]:
    """Differs between any two selections of data that could give different runs, wherever their files lie."""
    data, action = demos.source, demos.action
    vectors = {selector.name: data.feature(selector.key) for selector in demos.observations}
    dims = data.action_dims(action.key)
    fingerprint = {
        "data_rate": data.rate,
        "data_actions": [f"{dims[index].name} ({dims[index].kind}, {dims[index].unit})" for index in action.indices],
        "observation_names": _compute_digest({name: feature.names for name, feature in vectors.items()}),
        "observation_units": _compute_digest({name: feature.units for name, feature in vectors.items()}),
        "instructions": _compute_digest([list(data.tasks), data.task_changes]),
    }
    identity = {"episodes": len(demos.ends), "frames": len(demos.actions), "digest": demos.compute_digest()}
    if sensors:
        identity["sensors"] = compute_sensor_digest(data, sensors)
        fingerprint["sensor_content"] = _digest_content(data, sensors)
    return identity | {FINGERPRINT: fingerprint}


def fingerprint_action_kinds(policy: PolicyConfig) -> dict[str, Any]:
    """For a run derived from `policy`, whose kinds `configure` can change without changing its weights."""
    return {FINGERPRINT: {"action_kinds": [dim.kind for dim in policy.get_features().actions]}}


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _digest_content(data: Dataset, sensors: Sequence[SensorSpec]) -> str:
    """Covers every frame and each pretrained encoder. Files are hashed as stored, which needs no decoding."""
    digests = [sensor.model.digest for sensor in sensors if sensor.model]
    paths: dict[Path, None] = {}
    for key in dict.fromkeys(sensor.key for sensor in sensors if sensor.modality.kind != "text"):
        for episode in range(len(data)):
            paths |= dict.fromkeys(files := data.feature(key).files(episode))
            if not files:
                digests.append(hashlib.sha256(np.ascontiguousarray(data.read(key, episode))).hexdigest())
    files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    with ThreadPoolExecutor(get_usable_core_count()) as pool:  # hashing releases the GIL
        digests += pool.map(
            compute_file_digest, [file for file in files if file.is_file() and file.name != ".DS_Store"]
        )
    return _compute_digest(digests)


def validate_v1_metadata(run: RunDirectory, config: dict[str, Any], features: FeatureSpec) -> None:
    """Compare a run that has no `FINGERPRINT` by the rate, names and units that its model records."""
    run.validate_config(POLICY_KIND, config)
    if run.manifest.exists() and FINGERPRINT not in (manifest := run.read_manifest())["config"]["data"]:
        stored = POLICY_SCHEMA.decode(manifest["model"], ResolvedPolicyConfig, str(run.manifest)).policy.get_features()
        expected, found = ([spec.rate, [(dim.name, dim.unit) for dim in spec.actions]] for spec in (stored, features))
        require(
            found == expected,
            f"{run.path} holds a different run (rate and actions were {expected}, now {found}). Choose another --out.",
        )


def describe_source(digest: str, policy: PolicyConfig, options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the manifest entries that identify the policy that a run derives from."""
    return {"source": {"weights": digest, **(options or {})}} | fingerprint_action_kinds(policy)


def has_training_data(run: RunDirectory) -> bool:
    """Whether one dataset holds all that the run learned from."""
    data = run.read_manifest()["config"].get("data")
    return data is not None and "instructions" not in data  # which only `finetune --data` records


def get_data_options(run: RunDirectory) -> dict[str, Any]:
    """Return the options with which the run, or the one that it derives from, read its training data."""
    config = run.read_manifest()["config"]
    options = config["options"] if config["command"] == "train" else config.get(DATA_OPTIONS, {})
    names = [*flatten_options(InputConfig()), "batch_size"]
    return {name: value for name, value in options.items() if name in names}


def get_data_entries(run: RunDirectory) -> dict[str, Any]:
    """Return the manifest entries with which a derived run finds the same training data."""
    data = run.read_manifest()["config"].get("data")
    return {} if data is None else {"data": data, DATA_OPTIONS: get_data_options(run)}


class SelectedData(NamedTuple):
    dataset: Dataset
    demos: Demonstrations
    manifest_entries: dict[str, Any]
    """What identifies the data, for the manifest of a run that is derived with it."""
    inputs: InputConfig | None = None
    """If it is the run's own training data, the options that it was read with."""
    batch_size: int | None = None


def select_training_data(
    run: RunDirectory, model: ResolvedPolicyConfig, data: DataSource | None, purpose: str, hint: str
) -> SelectedData:
    """Return the episodes that `run` was trained on, from `data` or their last path. Other data is refused."""
    if data is None:
        paths = [run.path / path for path in model.data_paths]
        require(
            paths and all(path.exists() for path in paths),
            f"{purpose} training data, last seen at {', '.join(model.data_paths) or 'no path'}. {hint}",
        )
        data = paths
    dataset = open_dataset(data)
    features = model.policy.get_features()
    options = get_data_options(run)
    batch_size = options.pop("batch_size", None)
    # The run's own choice of observations, where it was left to the defaults.
    names = [selector.name for selector in features.observations]
    names += [sensor.name for sensor in features.sensors if not sensor.is_goal]
    inputs = apply_options(InputConfig(), options | {"obs": options.get("obs") or names})
    if "holdout" in options:
        demos = select_demonstrations(dataset, inputs, split_episodes(dataset, inputs.split)[0])
    else:  # a derived run of version 1, which did not record the split
        demos = select_demonstrations(dataset, inputs, range(len(dataset)))
        known = set(model.episode_hashes)
        demos = demos.select(
            [index for index, digest in enumerate(demos.compute_episode_hashes()) if digest in known] or [0]
        )
    entries = get_data_entries(run)
    differences = "; ".join(find_differences(entries["data"], compute_data_identity(demos, features.sensors)))
    require(not differences, f"{dataset.source} is not the data that {run.path} was trained on: {differences}.")
    return SelectedData(dataset, demos, entries, inputs, batch_size)


def select_policy_data(
    path: Path,
    run: RunDirectory | None,
    model: ResolvedPolicyConfig,
    data: DataSource | None,
    purpose: str,
    option: str,
) -> SelectedData:
    """`select_training_data`; or, for a policy without one training dataset, all of any `data` that fits it."""
    if run is not None and has_training_data(run):
        return select_training_data(run, model, data, purpose, f"Give it with {option}.")
    require(
        data is not None, f"{path} records no single training dataset. Give data with its observations, with {option}."
    )
    assert data is not None
    dataset = open_dataset(data)
    features = model.policy.get_features()
    validate_dataset_schema(features, dataset)
    demos = read_demonstrations(dataset, features.observations, features.action, range(len(dataset)))
    return SelectedData(dataset, demos, {"observations": compute_data_identity(demos, features.sensors)})
