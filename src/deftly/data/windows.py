"""The frame indices of each training window. Memory is proportional to the episodes, not to the frames.

After `convert_arrays`, each class takes and returns torch tensors, and needs nothing from the host.
"""

import copy
import importlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from deftly.specs import Array

RANDOM_RANGE = 2**40


def get_last_frame_indices(ends: Array) -> Array:
    """Return, for each of the N frames, the index of its episode's last frame. `ends` are exclusive."""
    return np.repeat(ends - 1, np.diff(ends, prepend=0))


def find_intervals(ends: Any, indices: Any) -> Any:
    """Return the interval that holds each of `indices`, given the exclusive `ends` of consecutive intervals."""
    library = np if isinstance(ends, np.ndarray) else importlib.import_module("torch")
    return library.searchsorted(ends, indices, side="right")


class _IndexTables:
    def convert_arrays(self, convert: Callable[[Array], Any]) -> Self:
        """Return a copy with `convert` applied to each of its arrays."""
        result = copy.copy(self)
        vars(result).update(
            {name: convert(array) for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        )
        return result


class FrameIntervals(_IndexTables):
    """The frames from each of `starts` to before each of `stops`, as one ascending sequence."""

    def __init__(self, starts: Array, stops: Array) -> None:
        self.count = int((stops - starts).sum())
        self._ends = (stops - starts).cumsum()
        self._offsets = stops - self._ends

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Any) -> Any:
        return indices + self._offsets[find_intervals(self._ends, indices)]

    def count_frames_before(self, frames: Array) -> Array:
        """Return how many of its frames precede each of `frames`."""
        intervals = find_intervals(self._ends + self._offsets, frames).clip(max=len(self._ends) - 1)
        return (frames - self._offsets[intervals]).clip(np.r_[0, self._ends][intervals], self._ends[intervals])

    def to_array(self) -> Array:
        return self[np.arange(self.count)]


class WeightedIntervals(_IndexTables):
    """Samples indices below ``ends[-1]``: first one of the intervals that `ends` bound, in proportion to `weights`."""

    def __init__(self, ends: Array, weights: Array) -> None:
        self._counts = np.diff(ends, prepend=0)
        self._starts = ends - self._counts
        self._thresholds = np.rint(weights.cumsum() / weights.sum() * RANDOM_RANGE).astype(np.int64)
        self._thresholds[np.flatnonzero(weights)[-1] :] = RANDOM_RANGE

    def select_indices(self, interval_draws: Any, index_draws: Any) -> Any:
        """Both arguments are uniform integers ``(B,)`` below `RANDOM_RANGE`."""
        intervals = find_intervals(self._thresholds, interval_draws)
        return self._starts[intervals] + index_draws % self._counts[intervals]


class WindowIndex(_IndexTables):
    """One window per step: the `n_obs` observations that end at it, and the `horizon` actions that start at it.

    A window is padded by repeating the episode's first or last frame, as the history is when a policy starts to act.
    If given, `chunk_ends` replaces the episodes' `ends` for the actions.
    """

    def __init__(self, ends: Array, n_obs: int, horizon: int, chunk_ends: Array | None = None) -> None:
        self.frame_count = int(ends[-1])
        self._ends = ends
        self._starts = np.r_[0, ends[:-1]]
        self._chunk_ends = ends if chunk_ends is None else chunk_ends
        self._observation_offsets = np.arange(1 - n_obs, 1)
        self._action_offsets = np.arange(horizon)

    def __len__(self) -> int:
        return self.frame_count

    def get_last_indices(self, index: Any) -> Any:
        """Return the last frame whose action may be part of the chunk of each window in `index`."""
        return self._chunk_ends[find_intervals(self._chunk_ends, index)] - 1

    def get_frame_indices(self, index: Any) -> tuple[Any, Any]:
        """Return the indices of the observations ``(B, n_obs)`` and actions ``(B, horizon)`` of windows ``(B,)``."""
        current = index[:, None]
        observations = (current + self._observation_offsets).clip(min=self._starts[find_intervals(self._ends, current)])
        return observations, (current + self._action_offsets).clip(max=self.get_last_indices(current))
