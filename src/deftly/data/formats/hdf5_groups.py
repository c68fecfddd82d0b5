"""HDF5 with one group per episode, as in robomimic, ALOHA and Minari."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import Feature, decode_image
from deftly.data.formats.flat_arrays import create_row_mismatch_problem, normalize_action_key
from deftly.data.problems import Problem
from deftly.errors import InputError, require
from deftly.specs import Array

IMAGES_PER_READ = 32


def open_file(path: Path) -> h5py.File:
    """Open `path` read-only, and without a lock, which requires a writable file system.

    If this process already has the file open, HDF5 requires the same locking mode, so each mode is tried.
    """
    for locking in (False, None, True):
        try:
            return h5py.File(path, "r", locking=locking)
        except PermissionError as error:  # the file is intact, so it must not be excluded as damaged
            raise InputError(f"There is no permission to read {path}.") from error
        except OSError as error:
            if "lock" not in str(error):
                raise
    return h5py.File(path, "r", locking="best-effort")


def get_node(group: h5py.Group, name: str) -> Any:
    """Return ``group[name]``. Raise `InputError` if the node or its contents are stored in another file."""
    node: Any = group
    for part in filter(None, name.split("/")):
        is_external = isinstance(node.get(part, getlink=True), h5py.ExternalLink)
        require(not is_external, f"{name!r} in {group.file.filename} links to a file outside the dataset.")
        node = node[part]
    is_external = node.file != group.file or (isinstance(node, h5py.Dataset) and (node.is_virtual or node.external))
    require(not is_external, f"{name!r} in {group.file.filename} is stored outside the dataset.")
    return node


def list_arrays(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Return every array below `group`, by its path. Links are not followed."""
    names: list[str] = []
    group.visititems(lambda name, node: names.append(name) if isinstance(node, h5py.Dataset) and node.shape else None)
    return normalize_action_key({name: get_node(group, name) for name in names})


@dataclass(frozen=True)
class EpisodeLocation:
    """The file and the group that contain one episode."""

    file: Path
    group: str
    length: int
    is_failure: bool = False
    """Whether its attribute `success` is false."""
    has_late_observations: bool = False
    """Whether each row's observation was recorded after its action. `length` then omits one row."""

    def get_first_row(self, name: str) -> int:
        return int(self.has_late_observations and not name.startswith(("obs/", "robot_states")))

    @property
    def label(self) -> str:
        return self.group.rpartition("/")[2] or self.file.name


def locate_episode(group: h5py.Group) -> EpisodeLocation:
    lengths = [len(get_node(group, name)) for name in ("actions", ACTION) if name in group]
    success = np.ravel(group.attrs.get("success", True)).astype(str)
    is_failure = success.size == 1 and success[0].lower() in ("false", "0", "0.0")
    return EpisodeLocation(Path(group.file.filename), group.name, lengths[0] if lengths else 0, is_failure)


def exclude_failures(locations: Sequence[EpisodeLocation], problems: list[Problem]) -> list[EpisodeLocation]:
    """Return the episodes that are not marked as failed, and append a problem that names the others."""
    if labels := [location.label for location in locations if location.is_failure]:
        listed = ", ".join(labels[:5]) + ", ..." * (len(labels) > 5)
        message = (
            f"{len(labels)} of {len(locations)} episodes have the attribute success=False, and are left out: {listed}."
        )
        problems.append(Problem("left_out", message))
    return [location for location in locations if not location.is_failure]


def _is_compressed(array: h5py.Dataset) -> bool:
    if array.ndim > 2 or not (array.dtype == np.uint8 or array.dtype.kind in "SO"):
        return False
    return any(
        not isinstance(row, str | np.integer) and bytes(row)[:3] in (b"\xff\xd8\xff", b"\x89PN")
        for row in (array[0], array[-1])
    )


def _decode_first_intact(array: h5py.Dataset) -> Array:
    """Decode one image for its shape. A damaged frame must raise when it is read, and not exclude the camera."""
    for index in range(len(array) - 1):
        with suppress(OSError):
            return decode_image(bytes(array[index]))
    return decode_image(bytes(array[-1]))


def _create_feature(locations: Sequence[EpisodeLocation], name: str, example: h5py.Dataset, is_bgr: bool) -> Feature:
    is_compressed = _is_compressed(example)

    def read_rows(episode: int) -> Array:
        with open_file(locations[episode].file) as file:
            values = get_node(file[locations[episode].group], name)[locations[episode].get_first_row(name) :]
            length = locations[episode].length
        return values[:-1] if len(values) == length + 1 else values  # the observation after the last action

    def iterate_images(episode: int, first_row: int = 0) -> Iterator[Array]:
        with open_file(locations[episode].file) as file:
            array = get_node(file[locations[episode].group], name)
            size = 1 if first_row else IMAGES_PER_READ
            for start in range(first_row, len(array), size):
                for frame in array[start : start + size]:
                    yield decode_image(bytes(frame))[..., :: -1 if is_bgr else 1] if is_compressed else frame

    sample = _decode_first_intact(example)[None] if is_compressed else example
    feature = Feature(
        sample.shape[1:],
        sample.dtype,
        iterate_images,
        lambda episode: [locations[episode].file],
        read_from=iterate_images,
    )
    return (
        feature
        if feature.is_camera or is_compressed
        else Feature(feature.shape, feature.dtype, read_rows, feature.files)
    )


def read_episode_groups(
    locations: Sequence[EpisodeLocation], path: Path, format: str, is_bgr: bool = False, **dataset_fields: Any
) -> Dataset:
    """Create a dataset from `locations`. `is_bgr` reverses the channels of compressed images."""
    problems = list(dataset_fields.pop("problems", ()))
    features = {}
    if longest := max(locations, key=lambda location: location.length, default=None):
        with open_file(longest.file) as file:
            group = file[longest.group]
            for key, array in list_arrays(group).items() if longest.length else ():
                # Other arrays describe the whole episode, as Isaac Lab's initial state does.
                if len(array) - longest.length in (0, 1):
                    name = array.name.removeprefix(group.name).lstrip("/")
                    try:
                        features[key] = _create_feature(locations, name, array, is_bgr)
                    except OSError as error:
                        problems.append(Problem("unreadable", f"left out, as {longest.label} is damaged: {error}", key))
                elif len(array) > 1 and not key.startswith(("initial_state", "init_state", "compress_len")):
                    problems.append(create_row_mismatch_problem(key, len(array), longest.length))
    lengths = np.array([location.length for location in locations], int)
    labels = [location.label for location in locations]
    return Dataset(
        features, lengths, format, (path,), labels=labels, problems=problems, **dataset_fields
    ).without_empty_episodes()
