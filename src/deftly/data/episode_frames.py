"""A sensor's frames, served from one cache file per episode, and decoded on demand where there is none."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from deftly.console import log_message, track_progress
from deftly.data.cache import get_episode_paths, lock_entry, reserve_files
from deftly.data.dataset import Dataset
from deftly.data.feature import resize_image
from deftly.data.mapped import concatenate_rows
from deftly.data.windows import find_intervals
from deftly.devices import get_usable_core_count
from deftly.errors import InputError, require_choice, require_range
from deftly.files import write_atomically
from deftly.specs import Array

MAX_BLOCKING_BYTES = 2**30
"""Frames beyond this size are cached in the background, and training does not wait for them."""
FrameReader = Callable[[int, int], Iterable[Array]]
"""Maps an episode index and a step to the episode's frames from that step on."""


def _write_episode(path: Path, frames: Iterable[Array], is_cancelled: threading.Event) -> None:
    with suppress(InterruptedError), write_atomically(path) as temporary, temporary.open("wb") as file:
        for frame in frames:
            if is_cancelled.is_set():
                raise InterruptedError
            file.write(np.ascontiguousarray(frame).data)
        file.flush()
        os.fsync(file.fileno())


class EpisodeFrames:
    """Indexed like an array ``(N, *frame_shape)`` of all frames of `data`. The values do not depend on the cache.

    Args:
        key: The feature whose files invalidate an episode's entry when they change.
        preprocessing: Identifies what `read_frames` computes. Its `repr` is part of the cache key.
        is_required: Cache every episode at once and regardless of the size limit, since one frame cannot be computed
            alone.
    """

    def __init__(
        self,
        data: Dataset,
        key: str,
        frame_shape: tuple[int, ...],
        dtype: np.dtype,
        read_frames: FrameReader,
        preprocessing: object = None,
        is_required: bool = False,
    ) -> None:
        self.key = key
        self.shape = (data.frames, *frame_shape)
        self.dtype = dtype
        self.starts = data.starts
        self.ends = data.ends
        self.frame_bytes = int(np.prod(frame_shape)) * dtype.itemsize
        self.nbytes = self.frame_bytes * data.frames
        self.read_frames: FrameReader | None = read_frames
        self.paths = get_episode_paths(data, key, frame_shape, dtype, preprocessing)
        sizes = dict(zip(self.paths, (data.lengths * self.frame_bytes).tolist(), strict=True))
        episodes = {path: episode for episode, path in enumerate(self.paths)}
        self.missing_episodes = [episodes[path] for path in reserve_files(self, sizes, is_required)]
        """Those for which the cache has space, but no file yet."""
        if is_required or self.nbytes <= MAX_BLOCKING_BYTES:
            self.fill_cache()

    def fill_cache(self) -> None:
        """Decode the missing episodes on all cores."""
        if not self.missing_episodes or (read_frames := self.read_frames) is None:
            return
        is_cancelled = threading.Event()

        def write_episode(episode: int) -> None:
            _write_episode(self.paths[episode], read_frames(episode, 0), is_cancelled)

        with lock_entry(self.paths[0]), ThreadPoolExecutor(get_usable_core_count()) as pool:  # decoders release the GIL
            if episodes := [episode for episode in self.missing_episodes if not self.paths[episode].exists()]:
                try:
                    with track_progress(f"Caching {self.key}", len(episodes)) as update_progress:
                        for count, _ in enumerate(pool.map(write_episode, episodes), start=1):
                            update_progress(count)
                finally:
                    is_cancelled.set()
        self.missing_episodes = []

    def fill_in_background(self) -> None:
        """Decode the missing episodes on a quarter of the cores, until this object is deleted."""
        if not self.missing_episodes or (read_frames := self.read_frames) is None:
            return
        log_message(f"Caching {len(self.missing_episodes)} episodes of {self.key} in the background.")
        jobs = iter([(self.paths[episode], episode) for episode in self.missing_episodes])
        is_cancelled = threading.Event()

        def write_episodes() -> None:
            for path, episode in jobs:
                if is_cancelled.is_set():
                    return
                with suppress(InputError, OSError):  # a damaged episode is reported when a batch needs it
                    _write_episode(path, read_frames(episode, 0), is_cancelled)

        count = max(get_usable_core_count() // 4, 1)
        threads = [threading.Thread(target=write_episodes, daemon=True) for _ in range(count)]

        def stop_threads() -> None:
            is_cancelled.set()
            for thread in set(threads) - {threading.current_thread()}:
                thread.join()

        for thread in threads:
            thread.start()
        weakref.finalize(self, stop_threads)

    def __len__(self) -> int:
        return self.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        """A `DataLoader` worker reads the cache files. A dataset's readers cannot be sent to it."""
        self.fill_cache()
        return vars(self) | {"read_frames": None}

    def _read_cached_frames(self, episode: int, step: int, out: Array) -> bool:
        """Fill `out` with the frames from `step` on, and return whether the cache had them."""
        try:
            with self.paths[episode].open("rb", buffering=0) as file:
                file.seek(step * self.frame_bytes)
                return file.readinto(out.data.cast("B")) == out.nbytes
        except FileNotFoundError:
            return False

    def _decode_frames(self, episode: int, step: int, out: Array) -> None:
        if self.read_frames is None:
            raise InputError(f"DataLoader workers need all of {self.key!r} in the cache. Raise DEFTLY_CACHE_GB.")
        for row, frame in zip(out, self.read_frames(episode, step), strict=False):
            row[...] = frame

    def __getitem__(self, indices: Array) -> Array:
        frames = np.empty((indices.size, 1, *self.shape[1:]), self.dtype)
        episodes = find_intervals(self.ends, indices.ravel())
        requests = zip(episodes.tolist(), (indices.ravel() - self.starts[episodes]).tolist(), frames, strict=True)
        if misses := [request for request in requests if not self._read_cached_frames(*request)]:
            with ThreadPoolExecutor(get_usable_core_count()) as pool:
                list(pool.map(lambda request: self._decode_frames(*request), misses))
        return frames.reshape(*indices.shape, *self.shape[1:])

    def iterate_episodes(self) -> Iterator[Array]:
        self.fill_cache()
        for episode, length in enumerate((self.ends - self.starts).tolist()):
            frames = np.empty((length, *self.shape[1:]), self.dtype)
            if not self._read_cached_frames(episode, 0, frames):
                self._decode_frames(episode, 0, frames)
            yield frames


def open_frames(
    data: Dataset,
    key: str,
    frame_shape: tuple[int, ...],
    dtype: np.dtype,
    read_frames: FrameReader,
    preprocessing: object = None,
    is_required: bool = False,
) -> EpisodeFrames | Array:
    """Return `EpisodeFrames`; or an array, if any episode is in memory and so has no persistent cache key."""
    if all(data.get_origin(episode).paths for episode in range(len(data))):
        return EpisodeFrames(
            data, data.aliases.get(key, key), frame_shape, dtype, read_frames, preprocessing, is_required
        )
    frames = (frame for episode in range(len(data)) for frame in read_frames(episode, 0))
    return np.fromiter(frames, (dtype, frame_shape), data.frames)


def open_camera(data: Dataset, key: str, size: tuple[int, int] | None = None) -> EpisodeFrames | Array:
    """`open_frames` for the camera `key`, resized to the height and width `size`. Every episode is cached."""
    require_choice("camera", data.aliases.get(key, key), data.cameras)
    height, width = size or data.feature(key).frame_shape[:2]
    for side in (height, width):
        require_range("size", side, 1, 8192)
    shape = (int(height), int(width), 3)

    def read_frames(episode: int, step: int) -> Iterator[Array]:
        return (resize_image(image, shape[:2]) for image in data.iterate_images(key, episode, step))

    return open_frames(data, key, shape, np.dtype(np.uint8), read_frames, is_required=True)


def cached_frames(data: Dataset, key: str, size: tuple[int, int] | None = None) -> Array:
    """Return every frame of a camera from the frame cache.

    The first call decodes on all cores. An episode is decoded again if its source files change.

    Args:
        data: The dataset.
        key: The camera's key.
        size: The height and width in pixels to resize to. By default, the stored size.

    Returns:
        Read-only ``(N, height, width, 3)`` uint8, memory-mapped if it is large. Episode i starts at ``data.starts[i]``.

    Raises:
        InputError: If `key` is not a camera, `size` is out of range, or a video is missing or damaged.
        OSError: If the cache's disk has too little free space.
    """
    frames = open_camera(data, key, size)
    if isinstance(frames, EpisodeFrames):
        frames = concatenate_rows(frames.iterate_episodes(), frames.shape, frames.dtype)
    frames.flags.writeable = False
    return frames
