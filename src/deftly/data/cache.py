"""The frame cache's files: one per episode, sensor and preprocessing, within a size limit and outside the dataset."""

import hashlib
import math
import os
import re
import shutil
import time
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from errno import ENOSPC
from functools import cache
from pathlib import Path

import filelock
import numpy as np

from deftly.data.dataset import Dataset, list_file_versions
from deftly.data.mapped import get_cache_directory as get_cache_directory
from deftly.errors import require
from deftly.files import PARTIAL_SUFFIX, read_json, require_outside, write_json

CACHE_VERSION = 3
"""Part of every entry's name, so that entries of another version are never read."""
DEFAULT_CACHE_GB = 20
MIN_FREE_BYTES = 10**9
STALE_SECONDS = 3600
"""A staging file of this age belongs to a process that was killed."""
GRAPH_SUBDIRECTORY = "graphs"
"""The cache subdirectory for compiled policies."""
# $DEFTLY_CACHE may also contain user files. Only files with the names that deftly generates are read or deleted.
_GRAPH_NAME = r"[0-9a-f]{16}(-blends|-prefix)?(-int8)?\.onnx"
_FRAMES_NAME = r"[0-9a-f]{16}-[0-9a-f]{16}\.(npy|frames)"
_METADATA_NAME = r"[0-9a-f]{16}(-[0-9a-f]{16})?\.json"
_reservations = weakref.WeakKeyDictionary[object, dict[Path, int]]()
"""For each object of this process that reads the cache, the size of each file that it needs."""


@dataclass(frozen=True)
class CacheEntry:
    file: str
    source: str
    key: str
    shape: tuple[int, ...]
    bytes: int


def get_cache_limit() -> float:
    """Return the frame cache's size limit in bytes."""
    text = os.environ.get("DEFTLY_CACHE_GB") or str(DEFAULT_CACHE_GB)
    require(re.fullmatch(r"\d+\.?\d*|\.\d+", text), f"DEFTLY_CACHE_GB must be a number of gigabytes, not {text!r}.")
    return float(text) * 1e9


def _compute_hash(value: object, length: int) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def get_episode_paths(
    data: Dataset, key: str, frame_shape: tuple[int, ...], dtype: np.dtype, preprocessing: object
) -> list[Path]:
    """Return the cache file of each episode, the same in any selection or mixture, and remove outdated ones."""
    directory = get_cache_directory() / "frames"
    require_outside(directory, data.paths, "the dataset", "Set DEFTLY_CACHE to another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    get_version = cache(lambda path: _compute_hash(list_file_versions(path), 16))

    @cache
    def create_entry(sources: tuple[Path, ...], key: str) -> str:
        identity = (CACHE_VERSION, [path.resolve() for path in sources], key, frame_shape, dtype.str, preprocessing)
        if not (path := directory / f"{_compute_hash(identity, 16)}.json").exists():
            source = " + ".join(map(str, sources))
            write_json(path, {"source": source, "key": key, "shape": (0, *frame_shape), "item_bytes": dtype.itemsize})
        return path.stem

    paths = []
    for episode, length in enumerate(data.lengths.tolist()):
        origin = data.get_origin(episode)
        files = data.feature(key).files(episode) or origin.paths
        version = _compute_hash((length, list(map(get_version, (*files, *origin.descriptions)))), 8)
        paths.append(
            directory / f"{create_entry(origin.paths, origin.aliases.get(key, key))}-{origin.index:08x}{version}.frames"
        )
    current_paths = {path.stem[:-8]: path for path in paths}
    for path in _list_files("frames", _FRAMES_NAME):
        if current_paths.get(path.stem[:-8], path) != path:
            path.unlink(missing_ok=True)
    return paths


def lock_entry(path: Path) -> filelock.BaseFileLock:
    """Return the lock of the entry that the file `path` belongs to. A second process waits, then finds the files."""
    return filelock.FileLock(path.with_name(f"{path.name.lstrip('.')[:16]}.lock"))


def reserve_files(owner: object, sizes: Mapping[Path, int], is_required: bool) -> list[Path]:
    """Evict the least recently used files to make space for `sizes`, and return the missing files that then fit.

    While `owner` exists, this process evicts none of them.

    Raises:
        OSError: If `is_required`, which overrides the size limit, and the disk has too little free space.
    """
    stats = {}
    for path in _list_files("frames", _FRAMES_NAME, include_partial=True):
        with suppress(FileNotFoundError):
            if not path.name.endswith(PARTIAL_SUFFIX):
                stats[path] = path.stat()
            elif time.time() - path.stat().st_mtime > STALE_SECONDS:
                path.unlink()
    existing = {path: size for path, size in sizes.items() if path in stats and stats[path].st_size == size}
    for path in sizes.keys() & stats.keys():
        with suppress(FileNotFoundError):
            os.utime(path) if path in existing else path.unlink()
    reserved = {path: size for files in _reservations.values() for path, size in files.items()} | existing
    directory = get_cache_directory()
    disk_bytes = shutil.disk_usage(directory).free + sum(stat.st_size for stat in stats.values())
    limit = min(get_cache_limit(), disk_bytes - MIN_FREE_BYTES)
    used_bytes = sum(reserved.values())
    missing = {}
    for path, size in sizes.items():
        added_bytes = size * (path not in reserved)
        if path not in existing and (is_required or used_bytes + added_bytes <= limit):
            missing[path] = size
            used_bytes += added_bytes
    if missing and used_bytes > disk_bytes:
        raise OSError(
            ENOSPC,
            f"The frame cache requires {used_bytes / 1e9:.1f} GB, and {disk_bytes / 1e9:.1f} GB is free. "
            f"Choose a smaller size, or set DEFTLY_CACHE to a different disk from {directory}",
        )
    for path in sorted(stats.keys() - reserved.keys() - sizes.keys(), key=lambda path: -stats[path].st_mtime):
        used_bytes += stats[path].st_size
        if used_bytes > limit:
            path.unlink(missing_ok=True)
    _reservations[owner] = existing | missing
    return list(missing)


def _list_files(directory_name: str, name_pattern: str, include_partial: bool = False) -> list[Path]:
    """List the regular files of a cache subdirectory that match `name_pattern`, and optionally their staging files."""
    if include_partial:
        name_pattern += rf"|\.{name_pattern}\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}"
    paths = sorted((get_cache_directory() / directory_name).glob("*"))
    return [
        path for path in paths if re.fullmatch(name_pattern, path.name) and path.is_file() and not path.is_symlink()
    ]


def list_cached_graphs() -> list[Path]:
    """List the compiled graphs that deftly wrote to the cache."""
    return _list_files(GRAPH_SUBDIRECTORY, _GRAPH_NAME)


def list_cache() -> list[CacheEntry]:
    """Return one entry for each cached sensor: its metadata file, source dataset, key, shape and size in bytes."""
    sizes = defaultdict[str, int](int)
    for path in _list_files("frames", _FRAMES_NAME):
        with suppress(FileNotFoundError):
            sizes[path.name[:16]] += path.stat().st_size
    entries = []
    for path in _list_files("frames", _METADATA_NAME):
        if size := sizes[path.name[:16]]:
            metadata = read_json(path)
            frame_count, *frame_shape = metadata["shape"]
            frame_count = frame_count or size // (math.prod(frame_shape) * metadata["item_bytes"])
            entries.append(
                CacheEntry(str(path), metadata["source"], metadata["key"], (frame_count, *frame_shape), size)
            )
    return entries


def clear_cache() -> list[CacheEntry]:
    """Delete the compiled graphs and the frame cache, and return the deleted entries.

    Waits for entries that are being written. Arrays that are already open stay valid.
    """
    entries = list_cache()
    for path in _list_files(GRAPH_SUBDIRECTORY, _GRAPH_NAME, include_partial=True):
        path.unlink(missing_ok=True)
    for path in (*_list_files("frames", _FRAMES_NAME, include_partial=True), *_list_files("frames", _METADATA_NAME)):
        with lock_entry(path):
            path.unlink(missing_ok=True)
    return entries
