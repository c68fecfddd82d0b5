"""The built-in dataset formats, in the order in which `open_dataset` tries them.

Each imports its reader in `read_dataset`, because the readers' libraries are slow to import.
"""

from dataclasses import dataclass
from pathlib import Path

from deftly.data.dataset import Dataset
from deftly.data.formats.paths import (
    BAG_SUFFIXES,
    CSV_SUFFIXES,
    HDF5_SUFFIXES,
    VIDEO_SUFFIXES,
    get_natural_sort_key,
    list_files,
)
from deftly.errors import require_extra
from deftly.registry import register_component

FORMAT_SUMMARY = (
    "LeRobot v2.0, v2.1 and v3.0; robomimic, LIBERO, Isaac Lab and D4RL HDF5; ALOHA episode directories; "
    "Diffusion Policy, DP3 and UMI zarr (a directory with its hidden .zgroup file, or a zip); Minari; RLDS; ROS bags "
    "and MCAP; OGBench and other npz; a directory with one CSV or one video per episode"
)


@register_component("format", "lerobot")
@dataclass(frozen=True)
class LeRobotFormat:
    def matches_path(self, path: Path) -> bool:
        return (path / "meta/info.json").is_file()

    def read_dataset(self, path: Path) -> Dataset:
        from deftly.data.formats.lerobot import read_lerobot

        return read_lerobot(path)


@register_component("format", "zarr")
@dataclass(frozen=True)
class ZarrFormat:
    def matches_path(self, path: Path) -> bool:
        if path.is_file():
            return path.suffix.lower() == ".zip"
        return (path / ".zgroup").is_file() or (path / "zarr.json").is_file()

    def read_dataset(self, path: Path) -> Dataset:
        from deftly.data.formats.replay_buffer import read_replay_buffer

        return read_replay_buffer(path)


@register_component("format", "minari")
@dataclass(frozen=True)
class MinariFormat:
    """A Minari dataset's directory, or its ``data`` subdirectory."""

    def matches_path(self, path: Path) -> bool:
        return _is_minari_storage(path / "data") or _is_minari_storage(path)

    def read_dataset(self, path: Path) -> Dataset:
        from deftly.data.formats.minari import read_minari

        return read_minari(path / "data" if _is_minari_storage(path / "data") else path)


def _is_minari_storage(directory: Path) -> bool:
    return (directory / "main_data.hdf5").is_file() or (
        (directory / "metadata.json").is_file() and (directory / "0").is_dir()
    )


@register_component("format", "hdf5")
@dataclass(frozen=True)
class HDF5Format:
    def matches_path(self, path: Path) -> bool:
        return bool(list_files(path, *HDF5_SUFFIXES))

    def read_dataset(self, path: Path) -> Dataset:
        from deftly.data.formats.hdf5 import read_hdf5

        return read_hdf5(path)


@register_component("format", "npz")
@dataclass(frozen=True)
class NPZFormat:
    def matches_path(self, path: Path) -> bool:
        return bool(list_files(path, ".npz"))

    def read_dataset(self, path: Path) -> Dataset:
        from deftly.data.formats.npz import read_npz

        return read_npz(path)


@register_component("format", "rlds")
@dataclass(frozen=True)
class RLDSFormat:
    """A TensorFlow Datasets directory, or its parent."""

    def matches_path(self, path: Path) -> bool:
        return path.is_dir() and bool(_list_rlds_versions(path))

    def read_dataset(self, path: Path) -> Dataset:
        require_extra("tfrecord", "formats")
        from deftly.data.formats.rlds import read_rlds

        return read_rlds(_list_rlds_versions(path)[-1])


def _list_rlds_versions(path: Path) -> list[Path]:
    files = sorted((*path.glob("features.json"), *path.glob("[0-9]*/features.json")), key=get_natural_sort_key)
    return [file.parent for file in files if file.with_name("dataset_info.json").is_file()]


@register_component("format", "rosbag")
@dataclass(frozen=True)
class ROSBagFormat:
    """A ROS bag or an MCAP file, or a directory with one for each episode."""

    def matches_path(self, path: Path) -> bool:
        return bool(_list_bags(path))

    def read_dataset(self, path: Path) -> Dataset:
        require_extra("rosbags", "formats")
        from deftly.data.formats.rosbag import read_bags

        return read_bags(path, _list_bags(path))


def _list_bags(path: Path) -> list[Path]:
    if (path / "metadata.yaml").is_file() and list_files(path, *BAG_SUFFIXES, ".zstd"):
        return [path]
    directories = sorted((file.parent for file in path.glob("*/metadata.yaml")), key=get_natural_sort_key)
    return [*list_files(path, *BAG_SUFFIXES), *(entry for entry in directories if _list_bags(entry))]


@register_component("format", "csv")
@dataclass(frozen=True)
class CSVFormat:
    def matches_path(self, path: Path) -> bool:
        return bool(list_files(path, *CSV_SUFFIXES))

    def read_dataset(self, path: Path) -> Dataset:
        from deftly.data.formats.csv import read_csv

        return read_csv(path)


@register_component("format", "video_directory")
@dataclass(frozen=True)
class VideoDirectoryFormat:
    def matches_path(self, path: Path) -> bool:
        return path.is_dir() and bool(list_files(path, *VIDEO_SUFFIXES))

    def read_dataset(self, path: Path) -> Dataset:
        from deftly.data.formats.video_directory import read_video_directory

        return read_video_directory(path)


@register_component("format", "zarr_parent_directory")
@dataclass(frozen=True)
class ZarrParentDirectoryFormat:
    """A directory with exactly one zarr or zip. It is last, so that an archive beside other data is ignored."""

    def matches_path(self, path: Path) -> bool:
        return path.is_dir() and len(list_files(path, ".zarr", ".zip")) == 1

    def read_dataset(self, path: Path) -> Dataset:
        return ZarrFormat().read_dataset(list_files(path, ".zarr", ".zip")[0])


@register_component("format", "npz_episode_directories")
@dataclass(frozen=True)
class NPZEpisodeDirectoriesFormat(NPZFormat):
    """A directory with a subdirectory for each episode, which holds one npz."""

    def matches_path(self, path: Path) -> bool:
        return any(path.glob("*/*.npz"))
