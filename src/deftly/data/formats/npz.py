"""NumPy archives: OGBench's, one file of stacked episodes, or a directory with one file per episode."""

import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import Feature
from deftly.data.formats.flat_arrays import (
    create_flat_dataset,
    create_row_mismatch_problem,
    find_episode_ends,
    normalize_action_key,
)
from deftly.data.formats.paths import list_episode_files
from deftly.data.problems import Problem
from deftly.errors import require
from deftly.specs import Array

MAX_BYTES = 8 * 2**30
"""The size limit of an archive member, which cannot be read partially."""


@dataclass(frozen=True)
class _Member:
    """An array that is read on first use."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def read_array(self) -> Array:
        if np.prod(self.shape, dtype=float) * self.dtype.itemsize > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 30} GiB. Save one file per episode")
        with np.load(self.path, allow_pickle=False) as archive:
            return archive[self.name].reshape(self.shape)

    values = cached_property(read_array)

    def __getitem__(self, rows: slice) -> Array:
        return self.values[rows]


def _list_members(path: Path, problems: list[Problem]) -> dict[str, _Member]:
    members = {}
    with zipfile.ZipFile(path) as archive:
        for name in (name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(f"{name}.npy") as file:
                is_version_1 = np.lib.format.read_magic(file) == (1, 0)
                shape, _, dtype = (
                    np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
                )(file)
            if dtype.hasobject:
                problems.append(Problem("left_out", "left out, as it is pickled, and deftly never unpickles.", name))
            elif shape:
                members[name] = _Member(path, name, shape, dtype)
    members = normalize_action_key(members)
    reasons = "".join(f" {problem}" for problem in problems)
    require(
        ACTION in members,
        f"{path} has no unpickled array 'action' or 'actions'. It has: {', '.join(members) or 'none'}.{reasons}",
    )
    return members


def _has_several_episodes(members: dict[str, _Member]) -> bool:
    ends = find_episode_ends(dict(members), members[ACTION].shape[0], ("terminals", "timeouts"))
    return ends is not None and len(ends) > 1


def read_npz(path: Path) -> Dataset:
    files = list_episode_files(path, ".npz")
    problems = list[Problem]()
    members = _list_members(files[0], problems)
    action_count = members[ACTION].shape[0]
    has_final_observation = len(members[ACTION].shape) < 3 and any(
        member.shape[0] == action_count + 1 for member in members.values()
    )
    if len(files) > 1 or (has_final_observation and not _has_several_episodes(members)):
        return _read_episode_files(path, files, members, problems)
    shape = members[ACTION].shape
    ends = None
    if len(shape) == 3:  # episodes, frames, dimensions
        ends = shape[1] * np.arange(1, shape[0] + 1)
        for key, member in members.items():
            if member.shape[:2] == shape[:2]:
                members[key] = _Member(member.path, member.name, (shape[0] * shape[1], *member.shape[2:]), member.dtype)
    return create_flat_dataset(members, ends, files[0], format="npz", problems=problems)


def _read_episode_files(
    path: Path, files: list[Path], first_members: dict[str, _Member], problems: list[Problem]
) -> Dataset:
    episodes = [first_members, *(_list_members(file, []) for file in files[1:])]
    lengths = np.array([episode[ACTION].shape[0] for episode in episodes])
    for file, members in zip(files, episodes, strict=True):
        require(
            not _has_several_episodes(members),
            f"{file} contains several episodes, but a directory requires one per npz. "
            f"Pass each file's path, such as {file.name}.",
        )
    longest = episodes[int(lengths.argmax())]

    def create_feature(key: str) -> Feature:
        def read_episode(episode_index: int) -> Array:
            values = episodes[episode_index][key].read_array()
            return (
                values[:-1] if len(values) == lengths[episode_index] + 1 else values
            )  # the observation after the last action

        return Feature(
            longest[key].shape[1:], longest[key].dtype, read_episode, lambda episode_index: [files[episode_index]]
        )

    features = {
        key: create_feature(key) for key, member in longest.items() if member.shape[0] - lengths.max() in (0, 1)
    }
    problems += [
        create_row_mismatch_problem(key, member.shape[0], lengths.max())
        for key, member in longest.items()
        if key not in features and member.shape[0] > 1
    ]
    labels = [file.name if file == path else file.relative_to(path).as_posix() for file in files]
    return Dataset(features, lengths, "npz", (path,), labels=labels, problems=problems).without_empty_episodes()
