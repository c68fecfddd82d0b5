"""Migrates the tensor names of version 1 weights and checkpoints. Values never change. Needs no torch.

A weights file is never rewritten, since its digest identifies it, so it is migrated from its own keys alone.
"""

import re
from collections.abc import Mapping

_DIFFUSION_POLICY_PREFIXES = {
    "features": "state_transform",
    "perception.readers": "observation_encoder.encoders",
    "codec.is_smooth": "transforms.0.is_smooth",
    "codec": "action_transform",
    "encoder": "context_encoder",
    "diffusion": "diffusion",
}
_HIGH_LEVEL_PREFIXES = {
    "upper.encoder": "proposal_model.context_encoder",
    "upper": "proposal_model",
    "overview": "state_transform",
    "changes.mean": "delta_normalizer.mean",
    "changes.scale": "delta_normalizer.scale",
    "changes.gain": "delta_normalizer.gain",
    "changes": "effect_mask",
    "chooses": "free_mask",
    "strictness": "goal_weights",
    "world": "world_normalizer",
    "possible": "precondition_model",
    "under_way": "active_skill_model",
    "moments": "moment_normalizer",
    "components": "components",
    "decoder": "decoder",
}
_TRAINING_PREFIXES = {
    "flow": "flow_teacher.diffusion",
    "flow_encoder": "flow_teacher.context_encoder",
    "decoder": "state_decoder",
    "boldness": "exploration_scale",
}
_COMPONENT_NAMES = {
    "normaliser": "normalizer",
    "attend": "self_attention",
    "consult": "cross_attention",
    "mix": "feed_forward",
}


def get_under[T](prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    """Return the entries whose key starts with `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def add_prefix[T](prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    return {prefix + key: value for key, value in tensors.items()}


def _rename_components(key: str, names: Mapping[str, str]) -> str:
    return ".".join(names.get(component, component) for component in key.split("."))


def _replace_prefix(key: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{key}.".startswith(f"{old}."):
            return new + key.removeprefix(old)
    return key


def _migrate_algorithm[T](tensors: Mapping[str, T]) -> dict[str, T]:
    """Move the policy's tensors under ``policy.``. Those that only training needs stay at the top level."""
    roots = {key.partition(".")[0] for key in tensors}
    if "members" in roots:
        result = {"policy.instruction_embeddings": tensors["meanings"]} if "meanings" in roots else {}
        for prefix in {re.sub(r"^(members\.\d+\.).*", r"\1", key) for key in tensors if key != "meanings"}:
            result |= add_prefix(
                f"policy.{prefix}", get_under("policy.", _migrate_algorithm(get_under(prefix, tensors)))
            )
        return result

    base = "policy."
    prefixes: dict[str, str] = {}
    if "upper" in roots:
        base = "policy.low_level."
        prefixes = {old: f"policy.high_level.{new}" for old, new in _HIGH_LEVEL_PREFIXES.items()}
    elif "actor" in roots:
        base = "policy.base."
        prefixes = {"actor": "policy.actor", "units": "policy.steering_scales"}
    elif "inverse" in roots:
        prefixes = {"changes": "policy.delta_normalizer", "wanted": "policy.target_return"}
        prefixes |= {"returns": "policy.return_encoder", "inverse": "policy.inverse_dynamics"}
    elif "changes" in roots:
        base = "policy.base."
        prefixes = {"changes": "policy.base.delta_normalizer", "value": "policy.base.value_model"}
    elif {"critic", "value"} <= roots:
        base = "policy.base."
        prefixes = {"critic": "policy.critic"}
    prefixes |= {old: base + new for old, new in _DIFFUSION_POLICY_PREFIXES.items()}
    prefixes |= {old: new for old, new in _TRAINING_PREFIXES.items() if old not in prefixes}
    return {
        _rename_components(_replace_prefix(key, prefixes), _COMPONENT_NAMES): value
        for key, value in tensors.items()
        if key != "probes"  # only the optimized time grid used them
    }


def migrate_weights[T](tensors: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """Return version 1 final weights under their version 2 keys.

    Args:
        names: For a model that is not a policy, the new name of each renamed component of a key.
    """
    if any(key.endswith("probes") for key in tensors):
        return get_under("policy.", _migrate_algorithm(tensors))
    return {_rename_components(key, names): value for key, value in tensors.items()}


def migrate_checkpoint[T](tensors: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """Return a version 1 checkpoint under its version 2 keys. Optimizer state is by parameter index, which is kept."""

    def migrate_model(state: dict[str, T]) -> dict[str, T]:
        if not any(key.endswith("probes") for key in state):
            return migrate_weights(state, names)
        policies = {
            "sampler.model.": "policy.",
            "student.": "policy.",
            "teacher.": "teacher.",
            "tutor.": "stage_teacher.",
        }
        if not any(key.startswith(tuple(policies)) for key in state):
            return _migrate_algorithm(state)
        others = {key: value for key, value in state.items() if not key.startswith(tuple(policies))}
        result = {_replace_prefix(key, _TRAINING_PREFIXES): value for key, value in others.items()}
        for old, new in policies.items():
            result |= add_prefix(new, migrate_weights(get_under(old, state), {}))
        return result

    model = migrate_model(get_under("model/", tensors))
    ema = model | migrate_model(get_under("average/", tensors))  # version 1 kept no average of a teacher
    optimizers = add_prefix("optimizer", get_under("optimiser", tensors))
    return add_prefix("model/", model) | add_prefix("ema/", ema) | optimizers
