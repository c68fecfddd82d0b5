"""Minari, in its HDF5, Arrow and Parquet storages. Each episode's last observation has no action, and is dropped."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from deftly.data.dataset import Dataset
from deftly.data.feature import Feature, decode_image
from deftly.data.formats.arrow import convert_to_numpy
from deftly.data.formats.flat_arrays import normalize_action_key
from deftly.data.formats.hdf5_groups import get_node, locate_episode, open_file, read_episode_groups
from deftly.data.formats.paths import get_natural_sort_key, list_files
from deftly.data.problems import Problem
from deftly.files import read_json
from deftly.specs import Array


def read_minari(directory: Path) -> Dataset:
    metadata = read_json(directory / "metadata.json") if (directory / "metadata.json").exists() else {}
    path = directory.parent if directory.name == "data" else directory
    if (directory / "main_data.hdf5").exists():
        with open_file(directory / "main_data.hdf5") as file:
            locations = [
                locate_episode(get_node(file, name))
                for name in sorted(file, key=get_natural_sort_key)
                if name.startswith("episode_")
            ]
        data = read_episode_groups(locations, path, "minari")
    else:
        data = _read_tables(directory, path, metadata)
    actual_counts = (("total_episodes", len(data)), ("total_steps", data.frames))
    messages = [
        f"metadata.json declares {key} as {metadata[key]}, but it is {count}."
        for key, count in actual_counts
        if metadata.get(key, count) != count
    ]
    return replace(data, problems=[*data.problems, *(Problem("false_metadata", text) for text in messages)])


def _get_box_shapes(space: Any, key: str) -> dict[str, tuple[int, ...]]:
    """Return the shape of each Box in the serialized `space`, by key. The tables store each Box flattened."""
    parts = space.get("subspaces", {})
    shapes = {key: tuple(space["shape"])} if space.get("type") == "Box" else {}
    for name, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        shapes |= _get_box_shapes(part, f"{key}/{name}")
    return shapes


def _read_tables(directory: Path, path: Path, metadata: dict[str, Any]) -> Dataset:
    episode_directories = sorted(
        (entry for entry in directory.iterdir() if entry.name.isdecimal()), key=lambda entry: int(entry.name)
    )
    files = [list_files(episode, ".arrow", ".parquet") for episode in episode_directories]
    sources = [pyarrow.dataset.dataset(episode_files, format=episode_files[0].suffix[1:]) for episode_files in files]
    box_shapes = _get_box_shapes(json.loads(metadata.get("observation_space", "{}")), "observations")

    @lru_cache(maxsize=2)
    def read_columns(episode: int) -> dict[str, pa.ChunkedArray]:
        table = sources[episode].to_table()
        while any(pa.types.is_struct(field.type) for field in table.schema):
            table = table.flatten()
        return normalize_action_key({name.replace(".", "/"): table[name] for name in table.column_names})

    def create_feature(key: str) -> Feature:
        def read_episode(episode: int) -> Iterable[Array]:
            column = read_columns(episode)[key][:-1]
            if pa.types.is_binary(column.type):
                return (decode_image(value.as_py()) for value in column)
            values = convert_to_numpy(column)
            return values.reshape(-1, *box_shapes[key]) if key in box_shapes else values

        first_frame = np.asarray(next(iter(read_episode(int(lengths.argmax())))))
        return Feature(first_frame.shape, first_frame.dtype, read_episode, lambda episode: files[episode])

    lengths = np.array([max(source.count_rows() - 1, 0) for source in sources])
    return Dataset(
        {key: create_feature(key) for key in read_columns(0)}, lengths, "minari", (path,)
    ).without_empty_episodes()
