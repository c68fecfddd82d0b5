"""Validates the keys of a mapping from an input file, so that no field is silently ignored."""

from typing import Any

from deftly.errors import require


def is_neutral(value: Any) -> bool:
    """Return whether `value` is null, false, zero or empty, or a list or mapping of only such values."""
    if isinstance(value, dict):
        return all(map(is_neutral, value.values()))
    if isinstance(value, list | tuple):
        return all(not isinstance(item, dict) and is_neutral(item) for item in value)
    return not value


def validate_fields(fields: Any, subject: str, supported: str, unsupported: str = "", hint: str = "") -> dict[str, Any]:
    """Return the mapping `fields`, or an empty one for None.

    Args:
        fields: The parsed value to validate.
        subject: The name of the mapping in error messages.
        supported: Space-separated keys that the caller handles, or that cannot affect its result.
        unsupported: Space-separated keys of the format that are accepted only with a neutral value.
        hint: The remedy for an unsupported field.

    Raises:
        InputError: A key is unknown, or is unsupported and has a value.
    """
    if fields is None:
        return {}
    require(isinstance(fields, dict), f"{subject} must be a mapping, not a {type(fields).__name__}.")
    for key, value in fields.items():
        if key in unsupported.split():
            require(is_neutral(value), f"{subject} sets {key!r}, which is not supported. {hint}".strip())
        else:
            names = supported.split()
            require(key in names, f"{subject} has the unknown key {key!r}. Supported: {', '.join(names) or 'none'}.")
    return fields
