"""Arrays in which all episodes are concatenated, as in zarr, D4RL and OGBench."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import Feature, create_concatenated_feature
from deftly.data.keys import EPISODE_NAME
from deftly.data.problems import Problem
from deftly.errors import require
from deftly.specs import Array

END_FLAGS = (
    *("terminals", "timeouts", "dones", "done", "terminations", "truncations", "terminated", "truncated"),
    *("terminal", "is_last", "next.done"),
)


def normalize_action_key(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the key ``actions`` to ``action``, the only key that is the same in every format."""
    return {ACTION if key == "actions" and ACTION not in arrays else key: value for key, value in arrays.items()}


def create_row_mismatch_problem(key: str, row_count: int, expected_count: int) -> Problem:
    return Problem("left_out", f"left out, as it has {row_count} rows and not {expected_count}.", key)


def find_episode_ends(arrays: dict[str, Any], row_count: int, flag_keys: Iterable[str] = END_FLAGS) -> Array | None:
    """Return each episode's exclusive end row, or None if unmarked. Pops explicit ends or lengths from `arrays`."""
    if "episode_ends" in arrays:
        return np.asarray(arrays.pop("episode_ends")[:])
    for key in ("episode_lengths", "traj_lengths"):
        if key in arrays:
            return np.cumsum(arrays.pop(key)[:])
    for key in sorted(arrays, key=lambda key: key != "episode_index"):
        if re.fullmatch(EPISODE_NAME, key) and arrays[key].shape in ((row_count,), (row_count, 1)):
            ids = np.ravel(arrays[key][:])
            return np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, row_count)
    if flags := [np.ravel(arrays[key][:])[:row_count] != 0 for key in flag_keys if key in arrays]:
        return np.union1d(np.flatnonzero(np.any(flags, axis=0)) + 1, [row_count])
    return None


def create_flat_dataset(
    arrays: Mapping[str, Any],
    ends: ArrayLike | None = None,
    path: Path | None = None,
    create_feature: Callable[[Any, Array], Feature] | None = None,
    **dataset_fields: Any,
) -> Dataset:
    """Create a dataset from concatenated episodes.

    Args:
        arrays: Sliceable arrays ``(N, ...)``, by key.
        ends: Each episode's exclusive end row. By default, from the flags or episode indices in `arrays`.
        path: The file or directory that contains `arrays`.
        create_feature: Creates a feature from an array and `ends`. By default, `create_concatenated_feature`.
        dataset_fields: Other fields of `Dataset`.

    Raises:
        InputError: If there are no arrays, or `ends` are not non-decreasing integers.
    """
    arrays = {key: value for key, value in normalize_action_key(arrays).items() if value.shape}
    source = path or "the data"
    require(arrays, f"{source} contains no arrays.")
    row_count = arrays[ACTION].shape[0] if ACTION in arrays else max(value.shape[0] for value in arrays.values())
    problems = list(dataset_fields.pop("problems", ()))
    ends = find_episode_ends(arrays, row_count) if ends is None else np.asarray(ends)
    if ends is None:
        ends = np.array([row_count])
        problems.append(Problem("false_metadata", "Nothing marks where episodes end, so all frames form one episode."))
    require(
        ends.ndim == 1
        and ends.size
        and np.all(ends % 1 == 0)
        and np.all(np.diff(ends.astype(np.int64), prepend=0) >= 0),
        f"The episode ends of {source} must be integers that never decrease, not {ends}.",
    )
    ends = ends.astype(np.int64)
    if ends[-1] != row_count:
        consequence = "the episodes are truncated" if ends[-1] > row_count else "the remaining frames are left out"
        problems.append(
            Problem(
                "false_metadata", f"The episodes cover {ends[-1]} frames, but there are {row_count}; {consequence}."
            )
        )
        ends = np.minimum(ends, row_count)
    features = {}
    for key, array in arrays.items():
        if array.shape[0] not in (row_count, ends[-1]):
            problems.append(create_row_mismatch_problem(key, array.shape[0], row_count))
        else:
            features[key] = (
                create_feature(array, ends)
                if create_feature
                else create_concatenated_feature(array, ends, files=lambda _: [path] if path else [])
            )
    paths = (path,) if path else ()
    return Dataset(
        features, np.diff(ends, prepend=0), paths=paths, problems=problems, **dataset_fields
    ).without_empty_episodes()
