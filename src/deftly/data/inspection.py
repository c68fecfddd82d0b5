"""Summarizes a dataset and reports its problems."""

import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from deftly.console import track_progress
from deftly.data import validation as checks
from deftly.data.cache import get_cache_directory
from deftly.data.dataset import ACTION, Dataset
from deftly.data.formats import DataSource, open_dataset
from deftly.data.keys import is_auxiliary_key, is_vector, list_default_observations
from deftly.data.problems import DataError, Problem
from deftly.devices import get_usable_core_count
from deftly.errors import InputError, require
from deftly.files import StrPath, require_outside
from deftly.specs import Array

MAX_VECTOR_SIZE = 256
"""Larger features, such as point clouds and depth maps, are checked one episode at a time, and only for finiteness."""


@dataclass(frozen=True)
class FeatureSummary:
    shape: tuple[int, ...]
    dtype: str
    camera: bool
    names: tuple[str, ...] | None
    units: tuple[str, ...] | None
    bytes: int
    """The size after decoding."""
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Inspection:
    format: str
    episodes: int
    frames: int
    rate: float | None
    tasks: tuple[str, ...]
    masks: dict[str, int]
    features: dict[str, FeatureSummary]
    problems: tuple[Problem, ...]
    report: str | None = None

    def get_overview_rows(self) -> list[tuple[str, str]]:
        rate = f"{self.rate:g} Hz, {self.frames / self.rate / 60:.1f} minutes in total" if self.rate else "unknown"
        rows = [
            ("Format", self.format),
            ("Episodes", f"{self.episodes:,}"),
            ("Frames", f"{self.frames:,}"),
            ("Rate", rate),
        ]
        rows += [("Task", task) for task in self.tasks[:5]]
        return rows + [("Mask", f"{name}: {count} episodes") for name, count in self.masks.items()]

    def get_feature_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("Feature", "Shape", "Type", "Range", "Units", "Size")]
        for key, summary in self.features.items():
            value_range = "" if summary.low is None else f"{summary.low:.4g} to {summary.high:.4g}"
            units = ", ".join(dict.fromkeys(summary.units or ["unknown"] * (not summary.camera)))
            rows.append(
                (
                    key,
                    str(summary.shape),
                    "camera" if summary.camera else summary.dtype,
                    value_range,
                    units,
                    f"{summary.bytes / 1e6:,.2f} MB",
                )
            )
        return rows


def inspect(data: DataSource, *, out: StrPath | None = None, report: bool = True, video: bool = True) -> Inspection:
    """Read all of a dataset, without modifying it, and report its features and problems.

    Args:
        data: Any source that `open_dataset` accepts.
        out: The path of the HTML report. By default, a file in the cache directory.
        report: Whether to write the report.
        video: Whether to decode every camera frame. If False, only missing videos are detected.

    Returns:
        The counts, feature summaries and problems, and the report's path if it was written.

    Raises:
        InputError: If `data` cannot be opened, or `out` is not an HTML path outside the dataset.
    """
    require(report or not out, "--out names the report, so it cannot be combined with --no-report.")
    try:
        dataset = open_dataset(data)
    except InputError:
        if out:
            _remove_stale_report(Path(out).expanduser())
        raise
    report_path = (
        Path(out).expanduser()
        if out
        else get_cache_directory() / "reports" / f"{hashlib.sha256(dataset.source.encode()).hexdigest()[:12]}.html"
    )
    if report:
        require_outside(report_path, dataset.paths, "the dataset")
        require(report_path.suffix.lower() in (".html", ".htm"), f"The report {report_path} must end in .html.")
        _remove_stale_report(report_path)
    features = {key: _summarize_feature(dataset, key) for key in dataset.shapes}
    problems = find_problems(dataset, video, features)
    tasks = tuple(filter(None, dataset.list_tasks()))
    masks = {name: len(indices) for name, indices in dataset.masks.items()}
    result = Inspection(
        dataset.format,
        len(dataset),
        dataset.frames,
        dataset.rate,
        tasks,
        masks,
        features,
        problems,
    )
    if not report:
        return result
    from deftly.data.inspection_report import write_inspection_report  # matplotlib is slow to import

    write_inspection_report(
        report_path, dataset, result.get_overview_rows(), result.get_feature_rows(), result.problems
    )
    return replace(result, report=str(report_path))


def find_problems(
    data: Dataset, video: bool, summaries: dict[str, FeatureSummary] | None = None
) -> tuple[Problem, ...]:
    """Return every problem of `data`, and set the ranges in `summaries`. With `video`, all frames are decoded."""
    summaries = summaries or {key: _summarize_feature(data, key) for key in data.shapes}
    problems = [*data.problems, *_check_values(data, summaries), *(_check_cameras(data) if video else ())]
    return tuple(dict.fromkeys(problems))


def _remove_stale_report(path: Path) -> None:
    """Delete `path` if it is the report of an earlier inspection, which must not outlast a failed inspection."""
    if path.suffix.lower() in (".html", ".htm") and path.is_file():
        content = path.read_bytes()
        if b"<title>Dataset " in content and b"The length of each episode." in content:
            path.unlink()


def _summarize_feature(data: Dataset, key: str) -> FeatureSummary:
    feature = data.feature(key)
    dtype = np.dtype(np.uint8) if feature.is_camera else feature.dtype
    units = tuple(dim.unit for dim in data.action_dims()) if key == ACTION else feature.units
    size = data.frames * math.prod(feature.shape) * dtype.itemsize
    return FeatureSummary(feature.frame_shape, dtype.name, feature.is_camera, feature.names, units, size)


def _check_values(data: Dataset, summaries: dict[str, FeatureSummary]) -> Iterator[Problem]:
    """Yield the problems of the numeric features, and set `low` and `high` in `summaries`."""
    observation_keys = [data.aliases.get(key, key) for key in list_default_observations(data)]
    motion_values: dict[str, Array] = {}
    for key in data.shapes:
        feature = data.feature(key)
        if feature.is_camera or feature.dtype.kind not in "fiub":
            continue
        is_small = is_vector(data, key) and math.prod(feature.shape) <= MAX_VECTOR_SIZE
        all_values = None
        if is_small:
            try:
                all_values = data.read(key)
                all_values = all_values.astype(np.promote_types(all_values.dtype, np.float32), copy=False)
            except DataError as error:
                yield error.problem
        low = math.inf
        high = -math.inf
        starts = data.starts
        for episode in range(len(data)):
            try:
                values = (
                    data.read(key, episode) if all_values is None else all_values[starts[episode] : data.ends[episode]]
                )
            except DataError as error:
                yield error.problem
                continue
            yield from checks.find_non_finite_values(key, episode, values)
            if (finite_values := values[np.isfinite(values)]).size:
                low = min(low, float(finite_values.min()))
                high = max(high, float(finite_values.max()))
        if low <= high:
            summaries[key] = replace(summaries[key], low=low, high=high)
        if all_values is not None:
            yield from checks.find_timestamp_gaps(data, all_values) if key == "timestamp" else ()
            yield from () if is_auxiliary_key(key) else checks.find_constant_dimensions(key, all_values, feature.names)
            motion_values |= {key: all_values} if key in (*observation_keys, ACTION) else {}
    if ACTION in motion_values:
        yield from checks.find_motion_problems(
            data,
            {key: motion_values[key] for key in observation_keys if key in motion_values},
            motion_values[ACTION],
            data.action_dims(),
        )


def _check_cameras(data: Dataset) -> Iterator[Problem]:
    jobs = [(key, episode) for key in data.cameras for episode in range(len(data))]
    if jobs:
        keys = [
            key for key in (*list_default_observations(data)[:1], ACTION) if key in data[0] and is_vector(data, key)
        ]
        try:
            motions = np.split(checks.normalize_motion(data.read(keys[0]).astype(np.float32)), data.ends[:-1])
        except (DataError, IndexError):
            motions = [None] * len(data)  # type: ignore[list-item]
        with track_progress("Decoding", len(jobs)) as update, ThreadPoolExecutor(get_usable_core_count()) as pool:
            for completed_count, problems in enumerate(
                pool.map(lambda job: checks.find_camera_problems(data, job[0], job[1], motions[job[1]]), jobs), start=1
            ):
                update(completed_count)
                yield from problems
