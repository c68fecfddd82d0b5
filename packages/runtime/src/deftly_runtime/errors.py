"""User-facing errors. Each message names the cause and the remedy."""

import re
from collections.abc import Collection


class DeftlyError(Exception):
    """The base class of every error that deftly raises deliberately."""


class InputError(DeftlyError, ValueError):
    """The user's data, options or observations are invalid."""


class NonFiniteError(DeftlyError, ArithmeticError):
    """A loss diverged, or a model produced a value that must not reach a motor."""


def require(condition: object, message: str) -> None:
    """Raise `InputError` with `message` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `InputError`, listing the valid choices, unless `value` is one of them."""
    require(value in choices, f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")


def require_range(name: str, value: float, low: float, high: float) -> None:
    """Raise `InputError` unless ``low <= value <= high``. NaN fails."""
    require(low <= value <= high, f"{name} must be between {low:,} and {high:,}, not {value}.")


def escape_control_characters(text: str) -> str:
    """Replace control characters with ``?``, so that a name in a dataset cannot inject terminal escape sequences."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)
