"""Lists a dataset's files, and validates the paths in its metadata."""

import re
from pathlib import Path, PureWindowsPath

from deftly.errors import require

BAG_SUFFIXES = (".mcap", ".db3", ".bag")
CSV_SUFFIXES = (".csv", ".tsv")
HDF5_SUFFIXES = (".hdf5", ".h5")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi")


def get_natural_sort_key(name: object) -> list[tuple[int, str]]:
    """Return a sort key that orders ``demo_2`` before ``demo_10``."""
    return [(int(part), "") if part.isdecimal() else (-1, part.lower()) for part in re.split(r"(\d+)", str(name))]


def list_files(path: Path, *suffixes: str) -> list[Path]:
    """List the file `path`, or the entries of the directory `path`, that end in one of `suffixes`, in natural order.

    The hidden files that macOS and office programs create in a directory are skipped.
    """
    entries = (
        [path] if path.is_file() else (entry for entry in path.iterdir() if not entry.name.startswith((".", "~$")))
    )
    matches = (entry for entry in entries if entry.suffix.lower() in suffixes)
    return sorted(matches, key=lambda entry: get_natural_sort_key(entry.stem))


def list_episode_files(path: Path, *suffixes: str) -> list[Path]:
    """`list_files`; or if there are none, the one such file in each of the subdirectories of `path`.

    Raises:
        InputError: If a subdirectory has several.
    """
    if (files := list_files(path, *suffixes)) or path.is_file():
        return files
    directories = (entry for entry in path.iterdir() if entry.is_dir() and not entry.name.startswith((".", "__MACOSX")))
    groups = [list_files(directory, *suffixes) for directory in sorted(directories, key=get_natural_sort_key)]
    for group in groups:
        require(
            len(group) <= 1,
            f"{path} needs one episode file per subdirectory, but has: {', '.join(map(str, group[:3]))}.",
        )
    return [file for group in groups for file in group]


def join_dataset_path(root: Path, relative_path: str) -> Path:
    """Join `root` and a path from its metadata. Symbolic links are allowed, as Hugging Face's cache consists of them.

    Raises:
        InputError: If `relative_path` is absolute or contains ``..``.
    """
    parsed = PureWindowsPath(relative_path)  # parses both separators, and drive letters
    require(
        not parsed.anchor and ".." not in parsed.parts,
        f"The metadata of {root} refers to {relative_path!r}, which is outside the dataset.",
    )
    return root.joinpath(*parsed.parts)
