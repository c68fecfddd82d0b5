"""Concatenates parts of several vector features, as for an action that a dataset stores in pieces."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from deftly.data.feature import Feature
from deftly.data.selectors import Selector
from deftly.errors import require
from deftly.specs import ActionDim, Array


def join_features(
    selectors: Sequence[Selector], get_feature: Callable[[str], Feature], read: Callable[[str, int | None], Array]
) -> Feature:
    """`get_feature` and `read` are the dataset's."""
    parts = [get_feature(selector.key) for selector in selectors]
    for selector, part in zip(selectors, parts, strict=True):
        require(not part.modality, f"{selector.key!r} is a sensor, but only vectors can be concatenated.")

    def read_values(episode: int | None = None) -> Array:
        arrays = (selector.select_values(read(selector.key, episode)) for selector in selectors)
        return np.hstack([array.reshape(len(array), -1) for array in arrays])

    return Feature(
        (sum(len(selector.indices) for selector in selectors),),
        np.result_type(*(part.dtype for part in parts)),
        read_values,
        lambda episode: [path for part in parts for path in part.files(episode)],
        read_values,
    )


def join_action_dims(selectors: Sequence[Selector], get_dims: Callable[[str], list[ActionDim]]) -> list[ActionDim]:
    """Return the selected dimensions. A name that several share gets its feature's key as a prefix."""
    pairs = [(selector.key, get_dims(selector.key)[index]) for selector in selectors for index in selector.indices]
    names = [dim.name for _, dim in pairs]
    return [dim if names.count(dim.name) == 1 else replace(dim, name=f"{key}.{dim.name}") for key, dim in pairs]
