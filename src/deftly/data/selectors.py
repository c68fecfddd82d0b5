"""Selectors of feature dimensions: ``state``, ``state[0:2]``, ``state[0,2,-1]``, ``tip=state[0:3]``."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from deftly.errors import InputError, require
from deftly.specs import Array, describe_shapes

Shapes = Mapping[str, tuple[int, ...]]

KEY_SEPARATOR = " + "
"""Joins selectors to the key of their concatenation."""
_SELECTOR = re.compile(r"\s*(?:(?P<name>[^=\[\]]+)=)?(?P<key>[^=\[\]]+)(?:\[(?P<items>[^\[\]]*)\])?\s*")


@dataclass(frozen=True)
class Selector:
    """A named selection of one feature's dimensions, which are indices into its flattened frame."""

    name: str
    key: str
    source_shape: tuple[int, ...]
    dims: tuple[int, ...] | None = None
    """None selects the whole feature, and keeps its shape."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.source_shape or (1,)) if self.dims is None else (len(self.dims),)

    @property
    def indices(self) -> tuple[int, ...]:
        return tuple(range(math.prod(self.source_shape))) if self.dims is None else self.dims

    def select_values(self, values: Array) -> Array:
        """Select from `values` ``(..., *source_shape)``, and return ``(..., *shape)``."""
        batch_shape = values.shape[: values.ndim - len(self.source_shape)]
        if self.dims is None:
            return values.reshape(*batch_shape, *self.shape)
        return values.reshape(*batch_shape, -1)[..., list(self.dims)]


def parse_selector(text: str, shapes: Shapes) -> Selector:
    """Parse `text` against the frame `shapes` of the available features.

    Raises:
        InputError: If `text` is malformed, the key is unknown, or an index is repeated or out of range.
    """
    match = _SELECTOR.fullmatch(text)
    if match is None:
        raise InputError(f"Cannot parse {text!r}. Write KEY, KEY[0:2], KEY[0,2] or NAME=KEY[0:2].")
    key = match["key"].strip()
    require(key in shapes, f"There is no feature {key!r}. There are: {describe_shapes(dict(shapes))}.")
    name = (match["name"] or key).strip()
    size = math.prod(shapes[key])
    if match["items"] is None:
        return Selector(name, key, shapes[key])
    dims = [dim for item in match["items"].split(",") for dim in _parse_dims(item, size, text)]
    require(len(set(dims)) == len(dims), f"{text!r} selects a dimension twice.")
    return Selector(name, key, shapes[key], tuple(dims))


def _parse_dims(item: str, size: int, text: str) -> range:
    try:
        bounds = [int(bound) if bound.strip() else None for bound in item.split(":")]
        dims = range(size)[slice(*bounds)] if len(bounds) > 1 else range(size)[int(item) :][:1]
    except (ValueError, TypeError):
        raise InputError(f"Cannot parse {item!r} in {text!r}. Write an index, or START:STOP.") from None
    # Python would clip an out-of-range slice. Here it indicates that the user expects a different feature layout.
    is_in_range = all(bound is None or -size <= bound <= size for bound in bounds[:2])
    require(is_in_range and dims, f"{text!r} is empty or out of range: the feature has {size} dimensions.")
    return dims
