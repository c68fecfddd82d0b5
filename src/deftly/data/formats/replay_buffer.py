"""The zarr replay buffer of Diffusion Policy, DP3 and UMI: arrays under ``data/``, and ``meta/episode_ends``."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.errors import UnknownCodecError
from zarr.storage import LocalStore, ZipStore

from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import Feature, create_concatenated_feature
from deftly.data.formats.flat_arrays import create_flat_dataset
from deftly.data.mapped import BLOCK_BYTES
from deftly.data.problems import Problem
from deftly.data.selectors import KEY_SEPARATOR
from deftly.data.windows import get_last_frame_indices
from deftly.errors import require
from deftly.specs import Array

METADATA_FILENAMES = (".zarray", "zarr.json")
UMI_KEYS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")


def _open_root(path: Path) -> Any:
    if path.is_dir():
        return zarr.open_group(LocalStore(path, read_only=True), mode="r")
    # The archive may contain either the directory's contents or the directory itself.
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    roots = {name.partition("meta/episode_ends/")[0] for name in names if "meta/episode_ends/" in name}
    require(len(roots) == 1, f"{path} must contain one zarr with meta/episode_ends, but contains {len(roots)}.")
    return zarr.open_group(ZipStore(path, mode="r"), mode="r", path=roots.pop())


def _read_full_array(array: zarr.Array) -> Array:
    """Read `array`, and raise `ValueError` if chunks appear to be lost.

    zarr reads a lost chunk as zeros, but writers also omit chunks that are all zeros. Omission is assumed for a flag,
    and if all-zero frames also occur outside the missing chunks.
    """
    values = np.asarray(array[:])
    if values.dtype.kind == "f" and (missing_count := array.nchunks - array.nchunks_initialized):
        is_blank = (values.reshape(len(values), -1) == (array.fill_value or 0)).all(1)
        chunk_size = array.chunks[0]
        in_blank_chunk = np.logical_and.reduceat(is_blank, np.arange(0, len(is_blank), chunk_size)).repeat(chunk_size)[
            : len(is_blank)
        ]
        if is_blank.any() and not (is_blank & ~in_blank_chunk).any() and len(np.unique(values)) > 4:
            raise ValueError(f"{missing_count} of its {array.nchunks} chunks are missing. Copy the dataset again.")
    return values


def _create_feature(path: Path, array: zarr.Array, ends: Array) -> Feature:
    source = path / array.path if path.is_dir() else path
    feature = create_concatenated_feature(array, ends, read_all=lambda: _read_full_array(array)[: ends[-1]])
    block_size = array.chunks[0] * max(BLOCK_BYTES // (array.nbytes // array.shape[0] * array.chunks[0] + 1), 1)
    read_block = lru_cache(maxsize=2)(lambda start: np.asarray(array[start : start + block_size]))

    def iterate_blocks(episode: int, size: int, read_rows: Callable[[int], Array]) -> Iterator[Array]:
        first_row = int(ends[episode - 1]) if episode else 0
        for start in range(first_row - first_row % size, ends[episode], size):
            yield read_rows(start)[max(first_row - start, 0) : ends[episode] - start]

    def iterate_frames(episode: int) -> Iterator[Array]:
        size = max(array.chunks[0], 32)
        return chain.from_iterable(iterate_blocks(episode, size, lambda start: np.asarray(array[start : start + size])))

    @cache
    def validate_chunks() -> None:
        if array.nchunks_initialized < array.nchunks and not feature.modality:
            _read_full_array(array)

    def read_rows(episode: int) -> Array:
        """Each call into zarr takes a millisecond, so consecutive episodes are read in one."""
        validate_chunks()
        return np.concatenate(list(iterate_blocks(episode, block_size, read_block)))

    return replace(feature, read_episode=iterate_frames if feature.is_camera else read_rows, files=lambda _: [source])


def _open_arrays(path: Path, root: Any, problems: list[Problem]) -> dict[str, zarr.Array]:
    """Open each array under data/ by itself, so that one with an unknown codec does not hide the others."""
    prefix = f"{root.path}/data/".lstrip("/")
    if path.is_dir():
        names = [
            file.relative_to(path).as_posix() for name in METADATA_FILENAMES for file in (path / "data").rglob(name)
        ]
    else:
        with zipfile.ZipFile(path) as archive:
            names = [
                name for name in archive.namelist() if name.startswith(prefix) and name.endswith(METADATA_FILENAMES)
            ]
    arrays = {}
    for key in sorted({name.removeprefix(prefix).rpartition("/")[0] for name in names} - {""}):
        try:
            if isinstance(node := root["data"][key], zarr.Array):
                arrays[key] = node
        except UnknownCodecError as error:
            hint = " Install its codec with pip install '.[formats]'." * ("imagecodecs" in str(error))
            reason = str(error).partition(". ")[0]
            problems.append(Problem("left_out", f"left out, as it cannot be decompressed: {reason}.{hint}", key))
    return arrays


def _add_umi_action(data: Dataset) -> Dataset:
    """UMI records only the gripper's motion. The action is then its next pose and width."""
    keys = [f"robot{index}_{name}" for index in range(2) for name in UMI_KEYS if f"robot{index}_eef_pos" in data.shapes]
    if ACTION in data.shapes or not keys or not set(keys) <= data.shapes.keys():
        return data
    joined_key = KEY_SEPARATOR.join(keys)
    rows = np.minimum(np.arange(data.frames) + 1, get_last_frame_indices(data.ends))
    files = data.feature(joined_key).files
    action = create_concatenated_feature(data.read(joined_key)[rows], data.ends, files=files)
    dims = [replace(dim, kind="position") for dim in data.action_dims(joined_key)]
    return replace(data, features={**data.features, ACTION: action}, actions=dims)


def read_replay_buffer(path: Path) -> Dataset:
    root = _open_root(path)
    require(
        "data" in root and "meta/episode_ends" in root,
        f"{path} is a zarr without data/ and meta/episode_ends. It contains: {', '.join(root) or 'nothing'}.",
    )
    problems = list[Problem]()
    arrays = _open_arrays(path, root, problems)
    ends = root["meta/episode_ends"][:]
    data = create_flat_dataset(arrays, ends, path, partial(_create_feature, path), format="zarr", problems=problems)
    if path.name == "replay_buffer.zarr" and (path.parent / "videos").is_dir():
        from deftly.data.formats.episode_videos import add_episode_videos

        data = add_episode_videos(data, path.parent / "videos")
    return _add_umi_action(data)
