"""Dataset file formats: `open_dataset`, and the `DatasetFormat` protocol that adds a format.

Where a file's rows and its metadata disagree, the built-in readers use the rows and report the difference.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import ArrayLike

from deftly.data.dataset import Dataset, convert_episode_to_arrays
from deftly.data.formats import builtin
from deftly.data.formats.flat_arrays import create_flat_dataset
from deftly.data.mixture import mix_datasets, select_episodes
from deftly.data.problems import require_downloaded
from deftly.errors import InputError, require
from deftly.files import StrPath
from deftly.registry import list_components, load_plugins

__all__ = ["DataSource", "DatasetFormat", "open_dataset"]

MAX_CHECKED_FILES = 1000
DataSource = StrPath | Dataset | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike] | StrPath | Dataset]


class DatasetFormat(Protocol):
    """A component of the kind ``format``: a frozen dataclass whose fields all have defaults.

    `open_dataset` uses the first format that matches. It tries third-party formats in the order of their
    registration, and then the built-in ones.
    """

    def matches_path(self, path: Path) -> bool:
        """Return whether the existing file or directory `path` has this format. Called for every opened path."""
        ...

    def read_dataset(self, path: Path) -> Dataset:
        """Read `path`, for which `matches_path` returned True, without modifying it."""
        ...


def open_dataset(source: DataSource, episodes: str | None = None) -> Dataset:
    """Open demonstrations without copying or modifying them.

    Args:
        source: A path in any registered format, or ``hf://owner/name``; a list of those, to mix them; a list with
            one ``{key: (T, ...)}`` mapping per episode; or one mapping of concatenated arrays with an
            ``episode_ends`` entry.
        episodes: Those that will be read, such as ``0:80``. From the hub, only their videos are fetched. The result
            still lists every episode.

    Returns:
        The episodes, whose features are read on demand.

    Raises:
        InputError: If `source` does not exist, matches no format, cannot be read or has no frames.
    """
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str) and source.startswith("hf://"):
        return _open_hub_dataset(source, episodes)
    if isinstance(source, str | PathLike):
        return _open_path(Path(source).expanduser())
    if isinstance(source, Mapping):
        require(
            "episode_ends" in source,
            "A mapping of arrays requires the key 'episode_ends'. Add it, or pass a list with one mapping per episode.",
        )
        arrays = convert_episode_to_arrays({key: source[key] for key in source if key != "episode_ends"}, 0)
        return create_flat_dataset(arrays, source["episode_ends"])
    items: list[Any] = list(source)
    if items and all(isinstance(item, str | PathLike | Dataset) for item in items):
        parts = [open_dataset(item, episodes if len(items) == 1 else None) for item in items]
        part_indices = [index for index, part in enumerate(parts) for _ in range(len(part))]
        return parts[0] if len(parts) == 1 else replace(mix_datasets(parts), part_indices=part_indices)
    return Dataset.from_episodes(items)


def _download_files(uri: str, **patterns: Any) -> Path:
    import huggingface_hub

    name, _, revision = uri.removeprefix("hf://").removeprefix("datasets/").partition("@")
    try:
        return Path(huggingface_hub.snapshot_download(name, repo_type="dataset", revision=revision or None, **patterns))
    except Exception as error:  # raised by huggingface_hub, or by whichever HTTP client it uses
        raise InputError(f"Cannot fetch {uri}: {error}") from error


def _open_hub_dataset(uri: str, episodes: str | None) -> Dataset:
    if episodes is None:
        return _open_path(_download_files(uri))
    root = _download_files(uri, ignore_patterns=["videos/*"])
    if not builtin.LeRobotFormat().matches_path(root):
        return _open_path(_download_files(uri))
    from deftly.data.formats.lerobot import list_video_files

    data = _open_path(root)
    return _open_path(_download_files(uri, allow_patterns=list_video_files(data, select_episodes(data, episodes))))


def _find_format(path: Path) -> DatasetFormat:
    classes = list_components("format")
    third_party_classes = {name: cls for name, cls in classes.items() if cls.__module__ != builtin.__name__}
    for format_class in (third_party_classes | classes).values():
        dataset_format: DatasetFormat = format_class()
        if dataset_format.matches_path(path):
            return dataset_format
    contents = ", ".join(sorted(entry.name for entry in path.iterdir())[:8]) if path.is_dir() else path.name
    supported = "; ".join([builtin.FORMAT_SUMMARY, *third_party_classes, "hf://owner/name"])
    message = (
        f"{path} is not a dataset that deftly reads. Found: {contents or 'an empty directory'}. Supported: {supported}."
    )
    raise InputError(" ".join([message, *load_plugins()]))


def _open_path(path: Path) -> Dataset:
    require(path.exists(), f"There is no dataset at {path}.")
    try:
        return _find_format(path).read_dataset(path)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each library has its own exception types for a malformed file
        for file in [path] if path.is_file() else islice(path.rglob("*"), MAX_CHECKED_FILES):
            require_downloaded(file)
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} cannot be read: {type(error).__name__}: {error}") from error
