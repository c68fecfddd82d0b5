"""Merges the action declarations of several sources."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from deftly.errors import require
from deftly.specs import ActionDim


def create_placeholder_names(key: str, size: int) -> list[str]:
    """Name each of the `size` dimensions of an unnamed feature by its index, as in ``action[0]``."""
    return [f"{key}[{index}]" for index in range(size)]


def are_placeholder_names(names: Iterable[str]) -> bool:
    return all(re.fullmatch(rf"action\[{index}\]", name) for index, name in enumerate(names))


def merge_action_dims(declarations: Sequence[tuple[str, Sequence[ActionDim]]], context: str) -> list[ActionDim]:
    """Combine the names, units and kinds that any source declares.

    Args:
        declarations: Pairs of a source's name and its action dimensions.
        context: The start of the error message.

    Raises:
        InputError: If two sources declare different sizes, names, name orders, units or kinds.
    """

    def require_equal(subject: str, values: Sequence[tuple[str, object]]) -> None:
        for source, value in values:
            require(
                value == values[0][1],
                f"{context}: {subject} {values[0][1]!r} in {values[0][0]}, but {value!r} in {source}.",
            )

    require_equal("the action's size is", [(source, len(dims)) for source, dims in declarations])
    names = [(source, tuple(dim.name for dim in dims)) for source, dims in declarations]
    declared_names = [(source, value) for source, value in names if not are_placeholder_names(value)] or names[:1]
    require_equal("the action's names are", declared_names)
    merged = []
    for index, name in enumerate(declared_names[0][1]):
        dim = ActionDim(name)
        for field in ("unit", "kind"):
            values = [(source, getattr(dims[index], field)) for source, dims in declarations]
            if known := [(source, value) for source, value in values if value != "unknown"]:
                require_equal(f"the {field} of the action {name!r} is", known)
                dim = replace(dim, **{field: known[0][1]})
        merged.append(dim)
    return merged
