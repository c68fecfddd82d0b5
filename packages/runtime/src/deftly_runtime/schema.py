"""Validators for stored JSON. They raise ValueError or TypeError, which `report_format_errors` converts."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from deftly_runtime.errors import InputError, require

VERSION = 2
"""The format version of the policy metadata and of the dataset statistics."""


@contextmanager
def report_format_errors(subject: str) -> Iterator[None]:
    """Convert the errors of migrating and decoding malformed JSON to an `InputError` that names `subject`."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"Invalid {subject}: the key {error} is missing.") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"Invalid {subject}: {error!s:.300}.") from None


def require_version(subject: str, version: object) -> None:
    require(
        type(version) is int and 1 <= version <= VERSION,
        f"Cannot read {subject} of format version {version!r:.20}: this runtime reads versions 1 to {VERSION}. "
        "Upgrade deftly or deftly-runtime.",
    )


def reject_unknown_keys(record: Any, known_keys: Collection[str]) -> None:
    """An unknown key may hold a limit, so ignoring it is unsafe."""
    for key in decode_type(record, dict):
        if key not in known_keys:
            raise ValueError(f"unknown key {key!r:.60}. If a later release wrote it, upgrade deftly or deftly-runtime")


def decode_type[T](value: Any, expected_type: type[T]) -> T:
    if not isinstance(value, expected_type) or isinstance(value, bool):
        raise TypeError(f"expected {expected_type.__name__}, got {value!r:.60}")
    return value


def decode_string(value: Any) -> str:
    return decode_type(value, str)


def decode_float(value: Any) -> float:
    return float(value if type(value) is int else decode_type(value, float))


def decode_integer(value: Any, minimum: int = 0, stop: float = float("inf")) -> int:
    if not minimum <= decode_type(value, int) < stop:
        raise ValueError(f"expected an integer in [{minimum}, {stop}), got {value}")
    return value


def decode_choice(value: Any, choices: Collection[str]) -> Any:
    if value not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}, got {value!r:.60}")
    return value


def decode_list[T](values: Any, decode_item: Callable[[Any], T], length: int | None = None) -> list[T]:
    if length not in (None, len(decode_type(values, list))):
        raise ValueError(f"expected {length} entries, got {values!r:.60}")
    return [decode_item(value) for value in values]
