"""The metadata of a LeRobot dataset. Any part of it may be incorrect or missing."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from deftly.data.formats.paths import get_natural_sort_key, join_dataset_path
from deftly.data.problems import Problem
from deftly.errors import require
from deftly.files import read_json

SIDECAR = "meta/deftly.json"
SIDECAR_VERSION = 1
"""The version of `SIDECAR`, in which `DatasetWriter` stores the metadata that LeRobot has no fields for."""
_TEMPLATE_VARIABLE = re.compile(r"\{(\w+)(?::(0?\d{0,2})d)?\}")


def read_sidecar(root: Path) -> dict[str, Any]:
    sidecar = read_json(root / SIDECAR) if (root / SIDECAR).is_file() else {}
    require(sidecar.get("version", 1) <= SIDECAR_VERSION, f"{root} was written by a newer deftly. Upgrade deftly.")
    return sidecar


def is_depth_entry(entry: Mapping[str, Any]) -> bool:
    info = {**(entry.get("video_info") or {}), **(entry.get("info") or {})}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def get_frame_shape(entry: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the shape that a feature's entry in info.json declares. An image's is ``(H, W, C)``."""
    shape = tuple(entry.get("shape") or ())
    if entry.get("dtype") in ("video", "image") and len(shape) == 3:
        return (*(shape[1:] if shape[0] <= 4 else shape[:2]), 1 if is_depth_entry(entry) else 3)
    return shape


def get_dimension_names(entry: Mapping[str, Any], size: int) -> tuple[str, ...] | None:
    """Return the `size` names in a feature's entry: from a list, a nested list, or a mapping of names or lists."""
    names = entry.get("names") or []
    if isinstance(names, dict):
        maps_to_indices = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if maps_to_indices else list(names.values())
    flat_names = [str(name) for part in names for name in (part if isinstance(part, list) else [part])]
    return tuple(flat_names) if len(flat_names) == size else None


class Metadata:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.info = read_json(root / "meta/info.json")
        self.problems = list[Problem]()
        self.version = str(self.info.get("codebase_version"))
        require(
            self.version.lstrip("v")[:2] in ("2.", "3."),
            f"{root} is a LeRobot dataset of version {self.version}. Supported: v2.0, v2.1 and v3.0.",
        )
        self.feature_entries: dict[str, dict[str, Any]] = self.info.get("features") or {}
        self.episodes = {row["episode_index"]: row for row in self._read_rows("episodes.jsonl", "episodes/*/*.parquet")}
        self.tasks = {
            row["task_index"]: next((value for value in row.values() if isinstance(value, str)), "")
            for row in self._read_rows("tasks.jsonl", "tasks.parquet")  # the text is pandas' index, named or not
        }

    def _read_rows(self, *patterns: str) -> Iterator[dict[str, Any]]:
        for path in (path for pattern in patterns for path in sorted((self.root / "meta").glob(pattern))):
            try:
                if path.suffix == ".jsonl":
                    yield from map(json.loads, filter(bytes.strip, path.read_bytes().splitlines()))
                elif not path.name.startswith("."):
                    file = pyarrow.parquet.ParquetFile(path)
                    names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                    yield from file.read(names, use_threads=False).to_pylist()
            except (OSError, ValueError, pa.ArrowException) as error:
                self.problems.append(Problem("unreadable", f"{path} is damaged: {error}"))

    def list_data_files(self) -> list[Path]:
        """List every file that matches the `data_path` template, including those that the metadata omits."""
        pattern = join_dataset_path(
            self.root, _TEMPLATE_VARIABLE.sub("*", self.info.get("data_path") or "data/*/*.parquet")
        )
        matches = self.root.glob(re.sub(r"\*+", "*", str(pattern.relative_to(self.root))))
        return sorted((path for path in matches if not path.name.startswith(".")), key=get_natural_sort_key)

    def locate_video(self, key: str, episode_index: int) -> tuple[Path | None, float | None, float | None]:
        """Return the file with a camera's frames for an episode, and their start and end in seconds, where known."""
        row = self.episodes.get(episode_index, {})
        template = self.info.get("video_path") or "videos/{video_key}"
        chunk_index, file_index, start_time, end_time = (
            row.get(f"videos/{key}/{name}") for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        )
        chunk_index = episode_index // (self.info.get("chunks_size") or 1000) if chunk_index is None else chunk_index

        if file_index is None and any("file" in name for name, _ in _TEMPLATE_VARIABLE.findall(template)):
            return None, None, None

        def substitute_variable(match: re.Match[str]) -> str:
            # Writers name the variables differently: episode_chunk or chunk_index, video_key or camera.
            for keyword, value in (("chunk", chunk_index), ("file", file_index), ("episode", episode_index)):
                if keyword in match[1]:
                    return format(int(value or 0), f"{match[2] or ''}d")
            return key

        start_time, end_time = (
            time if time is not None and math.isfinite(time) else None for time in (start_time, end_time)
        )
        return (
            join_dataset_path(self.root, _TEMPLATE_VARIABLE.sub(substitute_variable, template)),
            start_time,
            end_time or None,
        )
