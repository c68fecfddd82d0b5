"""Maps flat options, as users give them, onto configs that are groups of frozen dataclasses."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

import msgspec

from deftly.errors import InputError, require, require_choice

RENAMED_OPTIONS = {
    "average_decay": "ema_decay",
    "backdrop": "background_points",
    "blur": "state_noise",
    "chain": "skill_horizon",
    "coarse": "base_action",
    "draws": "noise_samples",
    "hand": "end_effector_key",
    "known": "existing_instructions",
    "magnify": "terminal_state_features",
    "moves": "position_action_key",
    "optimiser": "optimizer",
    "painter": "inpainting_model",
    "paintings": "background_count",
    "patience": "max_episode_steps",
    "photo": "rgb_image",
    "pins": "fixed_actions",
    "primitives": "spline_control_points",
    "propose": "hierarchy",
    "scatter": "object_position_std",
    "stray": "perturbation_std",
    "strength": "value_weight",
}
"""The current name of each option that release 0.1.0 called otherwise."""


def convert_value[T](value: Any, target_type: type[T], description: str) -> T:
    """Build `target_type` from dicts and lists. Raises `InputError` for a wrong type or a key that names no field."""
    try:
        builtins = msgspec.to_builtins(value, enc_hook=lambda array: array.tolist())
        result = msgspec.convert(builtins, target_type)
    except (msgspec.ValidationError, AttributeError) as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise InputError(f"Invalid {description}: {error}") from None
    if unknown_key := next(_find_unknown_keys(builtins, result, "$"), None):
        raise InputError(
            f"Invalid {description}: unknown key `{unknown_key}`. Remove or correct it, or upgrade deftly."
        )
    return result


def convert_known_keys[T](value: Mapping[str, Any], target_type: type[T], description: str) -> T:
    """`convert_value`, for a mapping whose other top-level keys the caller reads or validates."""
    names = target_type.__dataclass_fields__  # type: ignore[attr-defined]
    return convert_value({key: item for key, item in value.items() if key in names}, target_type, description)


def _find_unknown_keys(value: Any, converted: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict) and not isinstance(converted, msgspec.Struct):  # which has `forbid_unknown_fields`
        fields = vars(converted) if is_dataclass(converted) else converted
        for key, item in value.items():
            if key in fields:
                yield from _find_unknown_keys(item, fields[key], f"{path}.{key}")
            elif is_dataclass(converted):
                yield f"{path}.{key}"
    elif isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        for index, (item, converted_item) in enumerate(zip(value, converted, strict=True)):
            yield from _find_unknown_keys(item, converted_item, f"{path}[{index}]")


def flatten_options(config: Any) -> dict[str, Any]:
    """Return every option of `config` by name, without its groups."""
    groups = asdict(config)
    nested = {name: value for group in groups.values() if isinstance(group, dict) for name, value in group.items()}
    return nested or groups


def validate_option_names(options: Collection[str], allowed: Collection[str]) -> None:
    """Raise `InputError` for a name that is not in `allowed`. For a renamed option, it gives the new name."""
    for name in options:
        new_name = RENAMED_OPTIONS.get(name)
        require(name in allowed or not new_name, f"The option {name!r} has been renamed to {new_name!r}.")
        require_choice("option", name, allowed)


def apply_options[T](config: T, options: Mapping[str, Any]) -> T:
    """Return a copy of `config` with each option set in the group that has a field of its name."""
    groups = asdict(config)  # type: ignore[call-overload]
    owners = {name: group for group in groups.values() if isinstance(group, dict) for name in group}
    owners = owners or dict.fromkeys(groups, groups)  # a config that is a single group
    validate_option_names(options, owners)
    for name, value in options.items():
        is_single_item = isinstance(value, str) and isinstance(owners[name][name], tuple)
        owners[name][name] = (value,) if is_single_item else value
    return convert_value(groups, type(config), "option")
