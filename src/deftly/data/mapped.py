"""Arrays that are too large to hold in memory, as memory maps of temporary files."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import DTypeLike

from deftly.specs import Array

MAX_MEMORY_BYTES = 64 * 2**20
"""Of one array. A larger one is mapped."""
BLOCK_BYTES = 16 * 2**20


def get_cache_directory() -> Path:
    return Path(os.environ.get("DEFTLY_CACHE") or platformdirs.user_cache_dir("deftly")).expanduser()


def concatenate_rows(blocks: Iterable[Array], shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Concatenate `blocks` into an array of `shape`. A large one is mapped, and only one block is ever in memory."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= MAX_MEMORY_BYTES:
        return np.concatenate(list(blocks), dtype=dtype)
    directory = get_cache_directory()  # the system's temporary directory is often in memory
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).data)
        file.flush()
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0))


def _find_memory_map(array: object) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


def is_mapped(array: object) -> bool:
    return _find_memory_map(array) is not None


def release_pages(*arrays: object) -> None:
    """Unmap what was read of mapped `arrays`. It stays in the system's file cache, but is no memory of this process."""
    for memory_map in filter(None, map(_find_memory_map, arrays)) if hasattr(mmap, "MADV_DONTNEED") else ():
        memory_map.madvise(mmap.MADV_DONTNEED)


def iterate_slices(array: Array, starts: Iterable[int], stops: Iterable[int]) -> Iterator[Array]:
    """Yield the rows of `array` from each of `starts` to each of `stops`, and release them every `BLOCK_BYTES`."""
    released_row = 0
    for start, stop in zip(starts, stops, strict=True):
        yield array[start:stop]
        if (stop - released_row) * array.strides[0] >= BLOCK_BYTES:
            release_pages(array)
            released_row = stop
    release_pages(array)


def iterate_blocks(array: Array) -> Iterator[Array]:
    """Yield all rows of `array`, in blocks of about `BLOCK_BYTES`."""
    size = BLOCK_BYTES // array[0].nbytes + 1
    return iterate_slices(array, range(0, len(array), size), range(size, len(array) + size, size))


def gather_rows(array: Array, rows: Array) -> Array:
    """Return ``array[rows]`` for `rows` ``(N, ...)``, without leaving much of a mapped `array` resident."""
    if not is_mapped(array):
        return array[rows]
    parts = []
    for start in range(0, max(len(rows), 1), 128):  # the system may map 2 MB around each row
        parts.append(array[rows[start : start + 128]])
        release_pages(array)
    return np.concatenate(parts)
