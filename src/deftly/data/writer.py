"""Writes LeRobot v3.0 datasets, so that killing the process loses no finished episode.

Each episode has its own files, each written atomically. The data file is written last, and commits the episode.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import ArrayLike

from deftly.data import lerobot_layout as layout
from deftly.data.action_metadata import are_placeholder_names, merge_action_dims
from deftly.data.dataset import ACTION, convert_episode_to_arrays
from deftly.data.episode_recorder import EpisodeRecorder
from deftly.data.feature import Declaration, Feature
from deftly.data.formats.lerobot_metadata import (
    SIDECAR,
    SIDECAR_VERSION,
    get_dimension_names,
    get_frame_shape,
    is_depth_entry,
    read_sidecar,
)
from deftly.data.lerobot_layout import INDEX_COLUMNS
from deftly.data.statistics import Statistics, compute_statistics, merge_statistics
from deftly.errors import InputError, require, require_range
from deftly.files import LOCK_FILENAME, PARTIAL_SUFFIX, StrPath, lock_directory, read_json, write_json
from deftly.specs import ActionDim, Array, describe_shapes

NOMINAL_RATE = 10
"""The rate in Hz that info.json declares if the true rate is unknown, since LeRobot requires one."""


class DatasetWriter:
    """Records episodes as a LeRobot v3.0 dataset, or appends to one that a `DatasetWriter` created.

    The first frame defines the features. ``(H, W, 3)`` uint8 arrays are RGB cameras, and are encoded as video. A
    uint16 or float32 map with `depth` in its key is stored exactly, as LeRobot's depth images.

    Args:
        path: The dataset directory.
        rate: The control rate in Hz, or None if unknown.
        task: The default instruction.
        names: The name of each dimension, by feature key.
        actions: The name, unit and kind of each action dimension.
        lossless: Encode cameras losslessly, in much larger files.
        origin: A JSON description of the data's source. Appending requires the same origin.
        masks: Named lists of episode indices.
        robot_type: LeRobot's name of the robot, such as ``so101_follower``.
        units: The unit of each dimension, by feature key, for features other than the action.
        declarations: The key and info.json entry in a LeRobot v3.0 source, by feature key.

    Raises:
        InputError: If `path` contains other files or a dataset that contradicts the arguments, or another writer has
            locked it.
    """

    def __init__(
        self,
        path: StrPath,
        rate: float | None,
        *,
        task: str = "",
        names: Mapping[str, Sequence[str]] | None = None,
        actions: Sequence[ActionDim] | None = None,
        lossless: bool = False,
        origin: Mapping[str, Any] | None = None,
        masks: Mapping[str, Sequence[int]] | None = None,
        robot_type: str | None = None,
        units: Mapping[str, Sequence[str]] | None = None,
        declarations: Mapping[str, Declaration] | None = None,
    ) -> None:
        self.path = Path(path).expanduser()
        self._task = task
        self._names = dict(names or {})
        self._fps = rate or NOMINAL_RATE
        require_range("rate", self._fps if rate is None else rate, 0.001, 100_000)
        self._robot_type = robot_type
        self._units = dict(units or {})
        self._declarations = dict(declarations or {})
        self._action_size = len(actions) if actions else None
        if actions and not are_placeholder_names(dim.name for dim in actions):
            self._names[ACTION] = [dim.name for dim in actions]
        sidecar_fields = {
            "version": SIDECAR_VERSION,
            "rate": rate,
            "lossless": lossless,
            "origin": origin,
            "masks": masks,
        }
        self._sidecar = json.loads(
            json.dumps(sidecar_fields | {"actions": [asdict(dim) for dim in actions] if actions else None})
        )
        self._features: dict[str, dict[str, Any]] = {}
        self._recorder: EpisodeRecorder | None = None
        self._tasks: list[str] = []
        self.episode_tasks: list[list[str]] = []
        """The distinct instructions of each finished episode."""
        self._statistics: dict[str, Statistics] = {}
        self.episodes = 0
        self.frames = 0
        self._validate_directory()
        self._lock = lock_directory(self.path)
        if (self.path / "meta/info.json").exists():
            try:
                self._load_existing_dataset(actions)
            except BaseException:
                self._lock.release()
                raise

    def _validate_directory(self) -> None:
        if stored := read_sidecar(self.path):
            for name in ("origin", "rate", "lossless"):
                require(
                    stored[name] == self._sidecar[name],
                    f"{self.path} contains another dataset: its {name} is {stored[name]}, "
                    f"not {self._sidecar[name]}. Choose another --out.",
                )
            self._sidecar = stored
        elif self.path.exists():
            files = (entry for entry in self.path.rglob("*") if not entry.is_dir())
            require(
                self.path.is_dir()
                and all(file.name == LOCK_FILENAME or file.suffix == PARTIAL_SUFFIX for file in files),
                f"{self.path} contains files that DatasetWriter did not create. It never modifies them. "
                "Choose another --out.",
            )

    def _merge_declarations(self, stored_robot_type: str | None, actions: Sequence[ActionDim] | None) -> None:
        """Reject arguments that contradict the stored metadata, and store what they add to it."""
        context = f"{self.path} contains another dataset"
        require(
            len({stored_robot_type, self._robot_type} - {None}) < 2,
            f"{context}: its robot_type is {stored_robot_type!r}, not {self._robot_type!r}. Choose another --out.",
        )
        self._robot_type = self._robot_type or stored_robot_type
        if actions:
            stored_actions = [ActionDim(**dim) for dim in self._sidecar["actions"] or ()] or actions
            merged = merge_action_dims([("that dataset", stored_actions), ("the new episodes", actions)], context)
            if (merged_fields := [asdict(dim) for dim in merged]) != self._sidecar["actions"]:
                self._sidecar["actions"] = merged_fields
                write_json(self.path / SIDECAR, self._sidecar)
        for key, names in self._names.items():
            entry = self._features.get(self._sidecar["aliases"].get(key, key), {})
            stored_names = get_dimension_names(entry, len(names))
            require(
                not stored_names or are_placeholder_names(stored_names) or stored_names == tuple(names),
                f"{context}: {key!r} has the names {stored_names}, not {tuple(names)}.",
            )

    def _load_existing_dataset(self, actions: Sequence[ActionDim] | None) -> None:
        info = read_json(self.path / "meta/info.json")
        self._features = info["features"]
        self._merge_declarations(info.get("robot_type"), actions)
        episode_count = len(list(self.path.glob("data/*/*.parquet")))
        for episode in range(episode_count):
            require(
                self._get_episode_path(layout.DATA_TEMPLATE, episode).exists()
                and self._get_episode_path(layout.EPISODES_TEMPLATE, episode).exists(),
                f"Episode {episode} of {self.path} was removed or regrouped, so nothing can be appended. "
                "Choose another --out.",
            )
            (row,) = (
                pyarrow.parquet.ParquetFile(self._get_episode_path(layout.EPISODES_TEMPLATE, episode))
                .read()
                .to_pylist()
            )
            stored_statistics = [
                (*name.split("/")[1:], value) for name, value in row.items() if name.startswith("stats/")
            ]
            statistics = {
                key: {name: np.array(value) for stored_key, name, value in stored_statistics if stored_key == key}
                for key in self._features
            }
            self._update_totals(row["length"], row["tasks"], statistics)
        if (episode_count, self._robot_type) != (info["total_episodes"], info.get("robot_type")):
            self._write_totals()

    def _get_episode_path(self, template: str, episode: int, key: str = "") -> Path:
        return self.path / template.format(
            chunk_index=episode // layout.FILES_PER_CHUNK, file_index=episode % layout.FILES_PER_CHUNK, video_key=key
        )

    def _declare_features(self, frame: dict[str, Array]) -> None:
        aliases = {}
        features: dict[str, dict[str, Any]] = {}
        for key, value in frame.items():
            feature = Feature(value.shape, value.dtype, lambda _: ())
            declaration = self._declarations.get(key)
            name = declaration.key if declaration else layout.get_lerobot_key(key, feature.is_camera)
            require("/" not in name and "\\" not in name, f"{key!r} would be written as {name!r}, which has a slash.")
            aliases[key] = name
            require(
                name not in features and name not in INDEX_COLUMNS,
                f"{key!r} would be written as {name!r}, which is already in use. Rename it.",
            )
            require(value.size and value.ndim <= 5, f"{key!r} has shape {value.shape}, which LeRobot cannot store.")
            require(
                not feature.is_camera or (value.dtype == np.uint8 and not feature.channels_first),
                f"The camera {key!r} is {value.dtype} {value.shape}. Pass RGB as uint8 (height, width, 3).",
            )
            declared_sizes = {len(self._names.get(key, ())), len(self._units.get(key, ()))} - {0}
            declared_sizes |= {self._action_size} if key == ACTION and self._action_size else set()
            require(
                feature.is_camera or declared_sizes <= {value.size},
                f"{key!r} has {value.size} dimensions, but its names or units have {sorted(declared_sizes)}.",
            )
            is_named_depth = "depth" in key.lower() or (declaration and is_depth_entry(declaration.entry))
            if feature.is_camera:
                features[name] = layout.create_video_entry(value.shape, self._fps, self._sidecar["lossless"])
            elif feature.modality == "depth" and is_named_depth and value.dtype in (np.uint16, np.float32):
                features[name] = layout.create_depth_entry(value.shape, value.dtype, declaration and declaration.entry)
                self._sidecar.setdefault("depth_shapes", {})[name] = value.shape
                self._sidecar.setdefault("depth_dtypes", {})[name] = value.dtype.name
            else:
                features[name] = layout.create_column_entry(value.dtype.name, value.shape, self._names.get(key))
        features |= {name: layout.create_column_entry(dtype) for name, dtype in INDEX_COLUMNS.items()}
        for name, entry in self._declarations.values():
            if name in features:
                features[name] = layout.choose_entry(features[name], entry, self._sidecar["lossless"])
        self._features = features
        if self._units:
            self._sidecar["units"] = {aliases[key]: list(units) for key, units in self._units.items() if key in aliases}
        self._sidecar["aliases"] = {key: name for key, name in aliases.items() if key != name}
        write_json(self.path / SIDECAR, self._sidecar)
        self._write_totals()

    def add_frame(self, frame: Mapping[str, ArrayLike]) -> None:
        """Append one step to the current episode.

        Args:
            frame: The step's observations, and the ``action`` taken after them.

        Raises:
            InputError: If the keys, shapes or dtypes differ from the dataset's. The episode is then unchanged.
        """
        require(frame, "A frame must map keys to values, such as {'state': ..., 'action': ...}.")
        self._append_columns({key: _convert_to_array(value)[None] for key, value in frame.items()})

    def add_frames(self, columns: Mapping[str, Iterable[Array]]) -> None:
        """Append several steps to the current episode.

        Args:
            columns: For each key, an array ``(T, ...)``, or an iterator of frames that need not fit in memory.
        """
        if all(isinstance(values, np.ndarray) for values in columns.values()):
            self._append_columns(convert_episode_to_arrays(columns, self.episodes))  # type: ignore[arg-type]
        else:
            for values in zip(*columns.values(), strict=True):
                self.add_frame(dict(zip(columns, values, strict=True)))

    def _append_columns(self, columns: dict[str, Array]) -> None:
        """Validate `columns`, ``{key: (T, ...)}``, and append them to the current episode."""
        require(self._lock.is_locked, f"The writer of {self.path} is closed.")
        for key, values in columns.items():
            require(values.dtype.kind in "fiub", f"{key!r} is not numeric. Pass text as the episode's task.")
        if not any(map(len, columns.values())):
            return
        if not self._features:
            self._declare_features({key: values[0] for key, values in columns.items()})
        columns = {self._sidecar["aliases"].get(key, key): values for key, values in columns.items()}
        expected = {key: get_frame_shape(entry) for key, entry in self._features.items() if key not in INDEX_COLUMNS}
        actual = {key: values.shape[1:] or (1,) for key, values in columns.items()}
        if actual != expected | {key: tuple(shape) for key, shape in self._sidecar.get("depth_shapes", {}).items()}:
            raise InputError(f"A frame has {describe_shapes(actual)}, but the dataset has {describe_shapes(expected)}.")
        for key, values in columns.items():
            depth_dtype = self._sidecar.get("depth_dtypes", {}).get(key)
            dtype = depth_dtype or self._features[key]["dtype"].replace("image", "video")
            if not (values.dtype == np.uint8 if dtype == "video" else np.can_cast(values.dtype, dtype, "same_kind")):
                stored_dtype = dtype.replace("video", "uint8")
                raise InputError(f"{key!r} is {values.dtype}, but the dataset stores it as {stored_dtype}.")
            columns[key] = values.reshape(-1, *expected[key]).astype(depth_dtype or values.dtype, copy=False)
        if self._recorder is None:
            cameras = {
                key: (self._get_episode_path(layout.VIDEO_TEMPLATE, self.episodes, key), entry)
                for key, entry in self._features.items()
                if entry["dtype"] in ("video", "image")
            }
            self._recorder = EpisodeRecorder(cameras, self._fps)
        self._recorder.add_frames(columns)

    def _list_video_keys(self) -> list[str]:
        return [key for key, entry in self._features.items() if entry["dtype"] == "video"]

    def add_episode(self, episode: Mapping[str, ArrayLike], task: str | Sequence[str] | None = None) -> None:
        """Append `episode`, ``{key: (T, ...)}``, and call `end_episode` with `task`."""
        self._append_columns(convert_episode_to_arrays(episode, self.episodes))
        self.end_episode(task)

    def end_episode(self, task: str | Sequence[str] | None = None) -> None:
        """Save the current episode. When this returns, the episode is durable on disk.

        Args:
            task: The episode's instruction, or one for each step. By default, the writer's `task`.

        Raises:
            InputError: If the number of instructions differs from the number of steps.
        """
        recorder = self._recorder
        if recorder is None:
            return
        length = recorder.length
        task = self._task if task is None else task
        step_tasks = [task] * length if isinstance(task, str) else list(task)
        require(len(step_tasks) == length, f"task has {len(step_tasks)} instructions for {length} steps.")
        self._recorder = None
        columns, statistics = recorder.finish_episode()
        episode_tasks = list(dict.fromkeys(step_tasks))
        tasks = list(dict.fromkeys([*self._tasks, *episode_tasks]))
        task_indices = {text: index for index, text in enumerate(tasks)}
        step_indices = np.arange(length)
        indices = (
            step_indices / self._fps,
            step_indices,
            0 * step_indices + self.episodes,
            step_indices + self.frames,
            np.array([task_indices[text] for text in step_tasks]),
        )
        columns = {
            key: values if key in statistics else values.astype(self._features[key]["dtype"])
            for key, values in (columns | dict(zip(INDEX_COLUMNS, indices, strict=True))).items()
        }
        statistics |= {
            key: compute_statistics(values, length) for key, values in columns.items() if key not in statistics
        }
        if tasks != self._tasks:
            layout.write_tasks(self.path, tasks)
        summary = pa.Table.from_pylist([self._create_episode_row(length, episode_tasks, statistics)])
        layout.write_table(self._get_episode_path(layout.EPISODES_TEMPLATE, self.episodes), summary)
        layout.write_rows(self._get_episode_path(layout.DATA_TEMPLATE, self.episodes), columns)
        self._update_totals(length, episode_tasks, statistics)
        self._write_totals()

    def _create_episode_row(self, length: int, tasks: list[str], statistics: dict[str, Statistics]) -> dict[str, Any]:
        row: dict[str, Any] = {"episode_index": self.episodes, "tasks": tasks, "length": length}
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
        for prefix in ("data", "meta/episodes", *(f"videos/{key}" for key in self._list_video_keys())):
            row[f"{prefix}/chunk_index"], row[f"{prefix}/file_index"] = divmod(self.episodes, layout.FILES_PER_CHUNK)
        for key in self._list_video_keys():
            row[f"videos/{key}/from_timestamp"] = 0.0
            row[f"videos/{key}/to_timestamp"] = length / self._fps
        return row | {
            f"stats/{key}/{name}": value.tolist()
            for key, feature_statistics in statistics.items()
            for name, value in feature_statistics.items()
        }

    def _update_totals(self, length: int, tasks: list[str], statistics: dict[str, Statistics]) -> None:
        self.episode_tasks.append(tasks)
        self.episodes = self.episodes + 1
        self.frames = self.frames + length
        self._tasks = list(dict.fromkeys([*self._tasks, *tasks]))
        previous = self._statistics
        self._statistics = {
            key: merge_statistics([previous[key], feature_statistics]) if previous else feature_statistics
            for key, feature_statistics in statistics.items()
        }

    def _write_totals(self) -> None:
        totals = {
            key: {name: value.tolist() for name, value in feature_statistics.items()}
            for key, feature_statistics in self._statistics.items()
        }
        write_json(self.path / "meta/stats.json", totals)
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._robot_type,
            "fps": int(self._fps) if self._fps % 1 == 0 else self._fps,
            "total_episodes": self.episodes,
            "total_frames": self.frames,
            "total_tasks": len(self._tasks),
            "chunks_size": layout.FILES_PER_CHUNK,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": layout.DATA_TEMPLATE,
            "video_path": layout.VIDEO_TEMPLATE if self._list_video_keys() else None,
            "features": self._features,
        }
        write_json(self.path / "meta/info.json", info)

    def discard_episode(self) -> None:
        """Discard the steps added since the last episode ended."""
        recorder = self._recorder
        self._recorder = None
        if recorder is not None:
            recorder.discard_episode()

    def close(self) -> None:
        """Save any episode in progress, and release the directory's lock."""
        try:
            self.end_episode()
        finally:
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error_type is not None:
            self.discard_episode()  # an interrupted episode is not a demonstration
        self.close()


def _convert_to_array(value: ArrayLike) -> Array:
    """Convert `value`, with Python integers as floats: a 0 in the first frame does not imply an integer feature."""
    array = np.asarray(value)
    return array.astype(np.float64) if array.dtype.kind == "i" and isinstance(value, int | list | tuple) else array
