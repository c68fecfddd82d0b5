"""What an exported file records for evaluation, beside the runtime's metadata. Needs no torch."""

import json
from dataclasses import replace
from pathlib import Path

from deftly.data.selectors import Selector
from deftly.errors import require
from deftly.policies.config import ResolvedPolicyConfig
from deftly.policies.external_configs import ExportedPolicyConfig, infer_features
from deftly.policies.schema import POLICY_SCHEMA
from deftly_runtime import metadata
from deftly_runtime.graph import Graph

DATA_KEY = "deftly.data"
"""Where each observation is found in a dataset, and hashes of the training episodes. Version 1 files lack it."""


def encode_data_metadata(config: ResolvedPolicyConfig) -> str:
    features = config.policy.get_features()
    record = {
        "observations": POLICY_SCHEMA.encode(features.observations),
        "action": POLICY_SCHEMA.encode(features.action),
        "sensors": {sensor.name: {"key": sensor.key, "is_goal": sensor.is_goal} for sensor in features.sensors},
        "initial_state_hashes": config.initial_state_hashes,
        "episode_hashes": config.episode_hashes,
    }
    return json.dumps(record)


def read_exported_config(path: Path) -> ResolvedPolicyConfig:
    properties = Graph(path.read_bytes()).metadata
    require(metadata.KEY in properties, f"{path} was not written by deftly export.")
    runtime_metadata = json.loads(properties[metadata.KEY])
    features = infer_features(*metadata.decode_metadata(runtime_metadata))
    record = json.loads(properties.get(DATA_KEY, "{}"))
    if record:
        features = replace(
            features,
            observations=POLICY_SCHEMA.decode(record["observations"], tuple[Selector, ...], f"{path} at observations"),
            action=POLICY_SCHEMA.decode(record["action"], Selector, f"{path} at action"),
            sensors=tuple(replace(sensor, **record["sensors"][sensor.name]) for sensor in features.sensors),
        )
    return ResolvedPolicyConfig(
        ExportedPolicyConfig(path.name, features, runtime_metadata, path),
        initial_state_hashes=tuple(record.get("initial_state_hashes", ())),
        episode_hashes=tuple(record.get("episode_hashes", ())),
    )
