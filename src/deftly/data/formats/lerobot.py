"""LeRobot v2.0, v2.1 and v3.0. The rows' ``episode_index`` defines the episodes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from deftly.data.action_metadata import merge_action_dims
from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import Declaration, Feature, decode_image
from deftly.data.formats.arrow import convert_to_numpy
from deftly.data.formats.flat_arrays import normalize_action_key
from deftly.data.formats.lerobot_metadata import SIDECAR, Metadata, get_dimension_names, get_frame_shape, read_sidecar
from deftly.data.formats.lerobot_videos import create_video_feature
from deftly.data.formats.paths import join_dataset_path
from deftly.data.problems import Problem, require_downloaded
from deftly.data.timestamps import estimate_rate
from deftly.errors import InputError
from deftly.options import convert_value
from deftly.specs import ActionDim, Array

_INDEX_COLUMNS = ("episode_index", "frame_index", "task_index", "timestamp")
MAX_TIMESTAMP_COUNT = 1_000_000


@dataclass(frozen=True)
class _Shard:
    """One episode's rows in one file, in order."""

    file: Path
    rows: Array | range
    frame_indices: Array
    task_indices: Array
    times: Array
    """In seconds. Empty if the file has no timestamps, or past the first `MAX_TIMESTAMP_COUNT` of the dataset."""

    def get_rows(self) -> Array | slice:
        return slice(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else self.rows


@lru_cache(maxsize=4096)
def _get_consecutive_indices(count: int) -> Array:
    return np.arange(count)


def _compress_indices(indices: Array) -> Array:
    """Return `indices`, in memory that equal arrays share if they count up from 0 or are constant."""
    if (indices == indices[0]).all():
        return np.broadcast_to(indices[0], indices.shape)
    consecutive = _get_consecutive_indices(len(indices))
    return consecutive if np.array_equal(indices, consecutive) else indices


def _read_column(file: Path, key: str) -> pa.ChunkedArray:
    column = pyarrow.parquet.ParquetFile(file).read([key], use_threads=False)[key]
    pa.default_memory_pool().release_unused()  # the decoder's buffers, several times the column's size
    return column


def _scan_files(files: list[Path], problems: list[Problem]) -> dict[int, list[_Shard]]:
    episodes: dict[int, list[_Shard]] = defaultdict(list)
    row_count = 0
    for file in files:
        try:
            parquet_file = pyarrow.parquet.ParquetFile(file)
            table = parquet_file.read(
                [name for name in _INDEX_COLUMNS if name in parquet_file.schema_arrow.names], use_threads=False
            )
            columns = {name: convert_to_numpy(table[name]).ravel() for name in table.column_names}
            episode_indices = columns["episode_index"]
        except PermissionError as error:  # the file is intact, so it must not be excluded as damaged
            raise InputError(f"There is no permission to read {file}.") from error
        except (OSError, KeyError, ValueError, pa.ArrowException) as error:
            require_downloaded(file)
            problems.append(Problem("unreadable", f"{file} is damaged, and its episodes are left out: {error}"))
            continue
        if not len(episode_indices):
            problems.append(Problem("empty_episode", f"{file} has no frames, and is left out."))
            continue
        order = np.lexsort((columns.get("frame_index", np.arange(len(episode_indices))), episode_indices))
        for rows in np.split(order, np.flatnonzero(np.diff(episode_indices[order])) + 1):
            frame_indices = (
                columns["frame_index"][rows].astype(int) if "frame_index" in columns else np.arange(len(rows))
            )
            task_indices = columns["task_index"][rows] if "task_index" in columns else np.zeros(len(rows), int)
            times = (
                columns["timestamp"][rows]
                if "timestamp" in columns and row_count < MAX_TIMESTAMP_COUNT
                else np.empty(0)
            )
            row_count += len(rows)
            shards = episodes[int(episode_indices[rows[0]])]
            if shards and frame_indices[0] <= shards[-1].frame_indices[-1]:
                problems.append(
                    Problem(
                        "false_metadata",
                        f"{file} repeats episode_index {episode_indices[rows[0]]}; the duplicate is left out.",
                    )
                )
            else:
                file_rows = range(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
                shards.append(
                    _Shard(file, file_rows, _compress_indices(frame_indices), _compress_indices(task_indices), times)
                )
    return dict(sorted(episodes.items()))


def _create_column_feature(
    metadata: Metadata, episodes: list[list[_Shard]], key: str, arrow_type: pa.DataType, is_scalar: bool
) -> Feature:
    is_image = pa.types.is_struct(arrow_type)

    @lru_cache(maxsize=2)
    def read_column(file: Path) -> pa.ChunkedArray | Array:
        return _read_column(file, key) if is_image else convert_to_numpy(_read_column(file, key))

    def iterate_images(episode: int, start: int = 0) -> Iterator[Array]:
        for file, row in [(shard.file, row) for shard in episodes[episode] for row in shard.rows][start:]:
            cell = read_column(file)[int(row)].as_py()
            yield decode_image(cell.get("bytes") or join_dataset_path(metadata.root, cell["path"]).read_bytes())

    def read_rows(episode: int) -> Array:
        values = np.concatenate([read_column(shard.file)[shard.get_rows()] for shard in episodes[episode]])
        return values.reshape(len(values), -1) if is_scalar else values

    read_episode = iterate_images if is_image else read_rows
    try:
        first_frame = np.asarray(next(iter(read_episode(0))))
    except (OSError, TypeError, AttributeError):
        if not is_image or metadata.feature_entries.get(key, {}).get("dtype") != "image":
            raise
        # A damaged image must raise when it is read, and not exclude the camera.
        first_frame = np.broadcast_to(np.uint8(0), get_frame_shape(metadata.feature_entries[key]))
    return Feature(
        first_frame.shape,
        first_frame.dtype,
        read_episode,
        lambda episode: [shard.file for shard in episodes[episode]],
        read_from=iterate_images if is_image else None,
    )


def _check_metadata(
    metadata: Metadata, frame_indices: dict[int, Array], features: dict[str, Feature]
) -> Iterator[Problem]:
    for name, count in (
        ("total_episodes", len(frame_indices)),
        ("total_frames", sum(map(len, frame_indices.values()))),
    ):
        if metadata.info.get(name, count) != count:
            yield Problem(
                "false_metadata", f"info.json declares {name} as {metadata.info[name]}, but the rows have {count}."
            )
    for episode_index in metadata.episodes.keys() - frame_indices.keys():
        yield Problem("empty_episode", f"episode_index {episode_index} is listed but has no rows, and is left out.")
    for episode, (episode_index, indices) in enumerate(frame_indices.items()):
        if (declared := metadata.episodes.get(episode_index, {}).get("length", len(indices))) != len(indices):
            yield Problem("false_metadata", f"listed with {declared} frames, but has {len(indices)}.", None, episode)
        for gap in np.flatnonzero(np.diff(indices) != 1)[:10]:
            message = f"frame_index goes from {indices[gap]} to {indices[gap + 1]}."
            yield Problem("dropped_frames", message, None, episode, int(gap) + 1)
    for key, entry in metadata.feature_entries.items():
        if key not in features:
            if not any(problem.key == key for problem in metadata.problems):
                yield Problem("false_metadata", "declared in info.json, but not among the columns.", key)
            continue
        shape = get_frame_shape(entry)
        feature = features[key]
        if shape[: len(feature.shape) or None] != feature.shape and math.prod(shape) * math.prod(feature.shape) != 1:
            yield Problem("false_metadata", f"declared with shape {shape}, but has {feature.shape}.", key)
        elif feature.dtype.kind in "fiub" and entry.get("dtype") not in ("video", "image", feature.dtype.name):
            yield Problem("false_metadata", f"declared as {entry.get('dtype')}, but is {feature.dtype}.", key)


def _resolve_rate(metadata: Metadata, episodes: list[list[_Shard]], problems: list[Problem]) -> float | None:
    declared = metadata.info.get("fps")
    measured = estimate_rate([shard.times for shards in episodes for shard in shards]) if episodes else None
    if measured and not (declared and math.isclose(declared, measured, rel_tol=0.1)):
        problems.append(
            Problem("false_metadata", f"info.json declares fps as {declared}, but the timestamps imply {measured:g}.")
        )
        if 0.5 <= measured <= 2000:  # otherwise the timestamps are not in seconds
            return measured
    return float(declared) if declared else None


def _read_step_tasks(metadata: Metadata, episodes: list[list[_Shard]]) -> Iterator[list[str]]:
    for shards in episodes:
        indices = np.concatenate([shard.task_indices for shard in shards])
        yield [metadata.tasks.get(index, "") for index in indices[: None if np.ptp(indices) else 1].tolist()]


def _check_task_indices(metadata: Metadata, episodes: list[list[_Shard]]) -> Iterator[Problem]:
    for episode, shards in enumerate(episodes if metadata.tasks else ()):
        indices = np.unique(np.concatenate([shard.task_indices for shard in shards])).tolist()
        if unknown := [index for index in indices if index not in metadata.tasks]:
            yield Problem("false_metadata", f"task_index {unknown[0]} is not among the dataset's tasks.", None, episode)


def _read_actions(root: Path, sidecar: dict[str, Any], action: Feature | None) -> Sequence[ActionDim] | None:
    actions: Any = convert_value(sidecar.get("actions"), tuple[ActionDim, ...] | None, str(root))  # type: ignore[arg-type]
    if actions is None or action is None or action.names is None:
        return actions
    declarations = [(SIDECAR, actions), ("meta/info.json", list(map(ActionDim, action.names)))]
    return tuple(merge_action_dims(declarations, f"The metadata of {root} is contradictory"))


def _reshape_frames(feature: Feature, shape: tuple[int, ...]) -> Feature:
    def read_from(episode: int, start: int = 0) -> Iterator[Array]:
        assert feature.read_from is not None
        return (frame.reshape(shape) for frame in feature.read_from(episode, start))

    return replace(feature, shape=shape, read_episode=read_from, read_from=read_from)


def list_video_files(data: Dataset, episodes: Sequence[int]) -> list[str]:
    """Return the relative paths of the videos of `episodes` of a LeRobot dataset, or a pattern if one is unknown."""
    metadata = Metadata(data.paths[0])
    indices = [int(data.label(episode).split()[-1]) for episode in episodes]
    keys = [key for key, entry in metadata.feature_entries.items() if entry.get("dtype") == "video"]
    paths = {metadata.locate_video(key, index)[0] for key in keys for index in indices}
    return sorted(path.relative_to(metadata.root).as_posix() if path else "videos/*" for path in paths) or ["meta/*"]


def read_lerobot(root: Path) -> Dataset:
    metadata = Metadata(root)
    sidecar = read_sidecar(root)
    problems = metadata.problems
    features = {}
    shards_by_episode = _scan_files(metadata.list_data_files(), problems)
    episodes = list(shards_by_episode.values())
    frame_indices = {
        episode_index: _compress_indices(np.concatenate([shard.frame_indices for shard in shards]))
        for episode_index, shards in shards_by_episode.items()
    }
    for field in pyarrow.parquet.read_schema(episodes[0][0].file) if episodes else ():
        key = field.name
        if metadata.feature_entries.get(key, {}).get("dtype") != "video" and not key.startswith("__"):
            try:
                feature = _create_column_feature(
                    metadata,
                    episodes,
                    key,
                    field.type,
                    is_scalar=key.startswith(("action", "observation")) and not pa.types.is_nested(field.type),
                )
            except Exception as error:  # one unreadable column must not prevent reading the others
                problems.append(Problem("unreadable", f"left out, as it cannot be read: {error}", key))
            else:
                names = get_dimension_names(metadata.feature_entries.get(key, {}), math.prod(feature.shape))
                units = tuple(sidecar.get("units", {}).get(key, ())) or None
                features[key] = (
                    feature
                    if pa.types.is_struct(field.type) or feature.is_camera
                    else replace(feature, names=names, units=units)
                )
    rate = _resolve_rate(metadata, episodes, problems)
    for key, entry in metadata.feature_entries.items():
        if entry.get("dtype") == "video":
            features[key] = create_video_feature(
                metadata, key, frame_indices, metadata.info.get("fps") or rate or 30, problems
            )
        if key in features and key in sidecar.get("depth_shapes", {}):
            features[key] = _reshape_frames(features[key], tuple(sidecar["depth_shapes"][key]))
        if key in features and metadata.version.lstrip("v").startswith("3."):
            features[key] = replace(features[key], declaration=Declaration(key, entry))
    problems += _check_task_indices(metadata, episodes)
    problems += list(_check_metadata(metadata, frame_indices, features)) if episodes else []
    origin = sidecar.get("origin") or {}
    if len(episodes) < (expected_count := origin.get("episodes", 0)):
        problems.append(
            Problem(
                "false_metadata",
                f"Writing stopped after {len(episodes)} of {expected_count} episodes. Rerun the command that wrote it.",
            )
        )
    features = normalize_action_key(features)
    return Dataset(
        features,
        np.array([len(indices) for indices in frame_indices.values()], int),
        f"lerobot {metadata.version}",
        (root,),
        (root / "meta",),
        rate=sidecar.get("rate", rate),
        actions=_read_actions(root, sidecar, features.get(ACTION)),
        robot_type=metadata.info.get("robot_type"),
        labels=[f"episode_index {episode_index}" for episode_index in frame_indices],
        masks=sidecar.get("masks") or {},
        aliases={alias: key for alias, key in sidecar.get("aliases", {}).items() if key in features},
        problems=problems,
        # `collect` cycles through the paraphrases of a single simulated task.
        has_paraphrases="," not in str(origin.get("env", ",")) and not origin.get("has_goals"),
    ).with_step_tasks(_read_step_tasks(metadata, episodes))
