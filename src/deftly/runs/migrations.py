"""Migrates a version 1 manifest to version 2, in memory. Needs no torch.

Both versions are spelled out here as JSON, independently of any class. Unknown keys pass through, to be refused.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from deftly.errors import InputError
from deftly.options import RENAMED_OPTIONS

Json = dict[str, Any]

V1_FILE_NAMES = {"dataset_statistics.json": "experience.json", "online_training": "practice"}
V1_REMOVED_OPTIONS = ("warm_start", "replan", "tolerance")
_FEATURE_KEYS = {
    "anchors": "relative_state_indices",
    "blur": "state_noise",
    "close_ups": "terminal_state_features",
    "draws": "noise_samples",
    "measured": "measured_state_indices",
    "on_group": "uses_so3",
    "anchor": "reference",
    "centre": "center",
    "to": "target",
    "sense": "modality",
    "prepared": "preprocessed_shape",
    "mirrors": "flips",
}
_INPUT_KINDS = dict.fromkeys(("pointnet", "local-pointnet", "scene-tokens"), "point_cloud") | dict.fromkeys(
    ("dinov2", "siglip", "smolvlm"), "tokens"
)
_MODALITY_KINDS = {"picture": "image", "cloud": "point_cloud"}
_BACKBONE_SIZES = {"mlp": (128, 4), "unet": (32, 3), "transformer": (64, 3), "dit": (64, 3)}
_COMMANDS = {"distillation": "distill", "tuning": "finetune-env", "lesson": "finetune-data", "composition": "compose"}


def migrate_manifest(manifest: Any, path: Path) -> Any:
    """Return a version 1 `manifest` as version 2, and anything else unchanged."""
    if not (isinstance(manifest, dict) and manifest.get("version") == 1):
        return manifest
    try:
        result = _rename_keys(manifest, {"request": "config"}) | {"version": 2}
        if manifest["kind"] == "policy":
            result["model"] = _migrate_model(manifest["model"], manifest["request"].get("features", {}))
            result["config"] = _migrate_request(manifest["request"])
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise InputError(f"{path} does not describe a deftly run: {error!r}") from None
    return result


def _rename_keys(value: Mapping[str, Any], names: Mapping[str, str]) -> Json:
    return {names.get(key, key): item for key, item in value.items()}


def _migrate_options(options: Json) -> Json:
    """Rename options, and replace the removed samplers and grids by the process's default."""
    options = _rename_keys(options, RENAMED_OPTIONS)
    if options.get("sampler") == "adaptive":
        options |= {"sampler": None, "sampling_steps": None}
    if options.get("grid") == "optimised":
        options["grid"] = None
    if options.get("method") == "tune":
        options["method"] = "full"
    return {name: value for name, value in options.items() if name not in V1_REMOVED_OPTIONS}


def _migrate_request(request: Json) -> Json:
    groups = dict(request)
    config: Json = {"command": next((command for key, command in _COMMANDS.items() if key in groups), "train")}
    config |= {key: groups.pop(key) for key in ("rewards", "fingerprint") if key in groups}
    if "data" in groups:
        config["data"] = _rename_keys(groups.pop("data"), {"told": "instructions"})
    if source := groups.pop("teacher", None) or groups.pop("start", None):
        config["source"] = _migrate_options(source)
        config["data_options"] = _migrate_options(groups.pop("features"))
    config["options"] = _migrate_options({name: value for group in groups.values() for name, value in group.items()})
    for key in ("env", "runs"):
        if key in config["options"]:
            config[key] = config["options"].pop(key)
    if videos := config["options"].pop("videos", None):
        config["videos"] = videos
    return config


def _migrate_model(model: Json, feature_options: Json) -> Json:
    model = dict(model)
    names = {"notes": "notes", "starts": "initial_state_hashes", "episodes": "episode_hashes", "data": "data_paths"}
    result = {new: model.pop(old, []) for old, new in names.items()}
    if not (members := model.pop("members", None)):
        return result | {"policy": _migrate_policy(model, feature_options.get("waypoints"))}

    # Version 1 kept the sampling options and the declared action kinds of all members at the top level.
    layout = model["layout"]
    policies = []
    for member in members:
        policy = member["policy"] | {
            "sampling": model["sampling"] | {"guidance": member["policy"]["sampling"]["guidance"]}
        }
        policy["horizons"] = policy["horizons"] | {"n_executed": model["horizons"]["n_executed"]}
        policy["layout"] = policy["layout"] | {key: layout.get(key) for key in ("actions", "kinds_declared")}
        policies.append(_migrate_model(policy, {})["policy"])
    if not members[0]["instructions"]:
        weights = [member["weight"] for member in members]
        return result | {"policy": {"type": "ensemble", "members": policies, "weights": weights}}
    router = {"type": "task_router", "members": policies}
    router |= {"instructions": [member["instructions"] for member in members]}
    router |= {"lora_ranks": [member["rank"] for member in members]}
    text_sensor = next(sensor for sensor in _migrate_features(layout)["sensors"] if sensor["input_kind"] == "text")
    return result | {"policy": router | {"text_sensor": text_sensor}}


def _migrate_features(layout: Json) -> Json:
    def rename_recursively(value: Any) -> Any:
        if isinstance(value, dict):
            return {_FEATURE_KEYS.get(key, key): rename_recursively(item) for key, item in value.items()}
        return list(map(rename_recursively, value)) if isinstance(value, list) else value

    features = rename_recursively(layout)
    for sensor in features.get("sensors", ()):
        modality = _MODALITY_KINDS.get(sensor["modality"]["kind"], sensor["modality"]["kind"])
        sensor["modality"]["kind"] = modality
        sensor["input_kind"] = modality if modality == "text" else _INPUT_KINDS.get(sensor["encoder"], modality)
        sensor["is_vision_language"] = sensor["encoder"] == "smolvlm"
    return features


def _migrate_policy(model: Json, waypoints: float | None) -> Json:
    """Turn one flat description into a diffusion policy, inside the wrappers that its algorithm implies."""
    learning = model.pop("learning", None) or {}
    hierarchy = model.pop("hierarchy", None)
    algorithm = learning.get("algorithm")
    horizons = dict(model["horizons"])
    control_points = horizons.pop("primitives", None)
    transforms = [f"spline(control_points={control_points})"] if control_points else []
    if waypoints is not None:
        transforms.append(f"waypoints(tolerance={waypoints}, max_interval={horizons['n_executed']})")
    width, depth = _BACKBONE_SIZES[model["network"]["backbone"]]
    network = model["network"] | {
        "width": model["network"]["width"] or width,
        "depth": model["network"]["depth"] or depth,
    }
    policy = {"type": "diffusion", "features": _migrate_features(model.pop("layout")), **model}
    policy |= {"horizons": horizons, "network": network, "sampling": _migrate_options(model["sampling"])}
    policy |= {"transforms": transforms, "attends_to_tokens": False, "algorithm": algorithm}

    def get_option(name: str, default: float) -> float:
        return default if learning.get(name) is None else learning[name]

    if hierarchy:
        high_level = _rename_keys(hierarchy, {"chain": "skill_horizon", "skills": "skill_count"})
        return {"type": "hierarchical", "base": policy, "high_level": high_level}
    if algorithm in ("diffuser", "adapt-diffuser"):
        planner = {"type": "diffuser", "base": policy, "value_weight": get_option("strength", 1.0)}
        return {"type": "best_of_n", "base": planner, "candidates": get_option("candidates", 16)}
    if algorithm == "idql":
        return {"type": "best_of_n", "base": policy, "candidates": get_option("candidates", 32)}
    wrapper = {"decision-diffuser": "decision_diffuser", "dsrl": "noise_steering"}.get(algorithm or "")
    return {"type": wrapper, "base": policy} if wrapper else policy


def compute_v1_graph_name(model: Json, weights_digest: str, options: Mapping[str, Any]) -> str:
    """Return the name under which a version 1 run stores its compiled graph for the sampling `options`."""
    optional_keys: tuple[str, ...] = ("learning", "hierarchy", "members", "offsets", "ignored", "replan")
    optional_keys += ("degrees", "angle_centers", "kinds_declared")

    def drop_unset_keys(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: drop_unset_keys(item) for k, item in value.items() if item is not None or k not in optional_keys}
        return list(map(drop_unset_keys, value)) if isinstance(value, list) else value

    sampling = model["sampling"] | {"warm_start": 0.0, "replan": None}
    sampling |= {name: value for name, value in options.items() if name in sampling}
    horizons = model["horizons"] | ({} if model.get("learning") else {"n_executed": 1})
    description = drop_unset_keys(model | {"horizons": horizons, "sampling": sampling})
    return hashlib.sha256(msgspec.json.encode([weights_digest, ["0.1.0", description]])).hexdigest()[:16]
