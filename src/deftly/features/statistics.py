"""Computes the dataset statistics that the guard and the dry run use. Does not import torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from deftly.data.dataset import Dataset
from deftly.data.mapped import gather_rows
from deftly.data.wraparound import find_arc
from deftly.features.demonstrations import Demonstrations
from deftly.features.sensors import sample_frames
from deftly.specs import Array
from deftly.transforms.feature_spec import FeatureSpec
from deftly_runtime.dataset_statistics import DatasetStatistics, FeatureRange, compute_thumbnail
from deftly_runtime.instructions import MAX_INSTRUCTIONS
from deftly_runtime.rotations import PERIODS, unwrap_rotations, wrap_angles

OUTLIER_FRACTION = 0.001
"""The fraction of values at either end of a range that may be outliers."""
RANGE_MARGIN = 0.1
MAX_STEP_FACTOR = 1.25
SEGMENT_LENGTH = 500
"""In frames. A longer episode counts as several."""
_ROTATION_BOUNDS = {"quaternion": 1.0, "rotvec": 2 * np.pi}
"""Bounds that never apply, since clipping one component would change the rotation's axis."""


def compute_dataset_statistics(demos: Demonstrations, features: FeatureSpec) -> DatasetStatistics:
    """Compute outlier-robust ranges and limits of `demos`, in the dataset's units."""
    initial_frames = {name: gather_rows(values, demos.starts) for name, values in demos.features.items()}
    demos = demos.sample
    actions = demos.actions.astype(np.float64)
    rotation_dims = list_rotation_dims(features)
    starts = demos.starts
    low, high = _compute_robust_range(actions)
    previous = np.roll(actions, 1, 0)
    previous[starts] = actions[starts]
    max_step = _compute_robust_maximum(unwrap_rotations(actions, previous, rotation_dims) - previous, starts)
    min_limit = (high - low) / 100
    arcs = []
    for representation, dims in rotation_dims:
        if representation in PERIODS:
            arc_start, arc_end = _find_angle_range(actions[:, dims[0]], PERIODS[representation], max_step[dims[0]])
            arcs.append((dims[0], arc_start, arc_end))
            min_limit[dims] = (arc_end - arc_start) / 100
            # The raw extremes record the interval into which the data wraps its angles.
            low[dims] = actions[:, dims].min()
            high[dims] = actions[:, dims].max()
        elif bound := _ROTATION_BOUNDS.get(representation):
            low[dims] = -bound
            high[dims] = bound
    state_columns = list(features.measured_state_indices)
    for rotation in features.action_geometry.rotations:
        if rotation.reference is not None and rotation.reference.form == rotation.form:
            for dim, column in zip(rotation.columns, rotation.reference.columns, strict=True):
                state_columns[dim] = column
    poses = demos.states[:, [column or 0 for column in state_columns]].astype(np.float64)
    max_tracking_error = _compute_robust_maximum(unwrap_rotations(actions, poses, rotation_dims) - poses, starts)
    sources = [(selector.name, dim) for selector in features.observations for dim in range(len(selector.indices))]
    cameras = [sensor for sensor in features.sensors if sensor.modality.kind == "image" and not sensor.is_goal]
    return DatasetStatistics(
        low=low.tolist(),
        high=high.tolist(),
        max_step=np.maximum(max_step, min_limit).tolist(),
        max_tracking_error=np.maximum(max_tracking_error, min_limit).tolist(),
        measured_by=[None if column is None else sources[column] for column in state_columns],
        vectors={
            selector.name: _compute_feature_range(demos, index, initial_frames[selector.name])
            for index, selector in enumerate(features.observations)
        },
        rotation_dims=rotation_dims,
        thumbnails={
            camera.name: [
                compute_thumbnail(frame).round().ravel().tolist() for frame in sample_frames(demos.source, camera.key)
            ]
            for camera in cameras
        },
        instructions=list(list_instructions(demos.source)),
        arcs=arcs,
    )


def _find_angle_range(angles: Array, period: float, max_step: float) -> tuple[float, float]:
    """Return the arc that `angles` ``(N,)`` cover. It is a full turn if one `max_step` crosses the remaining gap."""
    start, end = find_arc(angles, period)
    if period - (end - start) <= max_step:
        return 0.0, period
    low, high = _compute_robust_range(wrap_angles(angles, (start + end) / 2, period))
    return float(low), float(high)


def _compute_robust_range(values: Array) -> tuple[Array, Array]:
    """Return the range without outliers, widened by `RANGE_MARGIN` but never beyond the data's extremes."""
    lower_quantile = np.quantile(values, OUTLIER_FRACTION, 0, method="higher")
    upper_quantile = np.quantile(values, 1 - OUTLIER_FRACTION, 0, method="lower")
    low = np.minimum(lower_quantile, upper_quantile)
    high = np.maximum(lower_quantile, upper_quantile)
    margin = RANGE_MARGIN * (high - low)
    return np.maximum(low - margin, values.min(0)), np.minimum(high + margin, values.max(0))


def _compute_robust_maximum(changes: Array, starts: Array) -> Array:
    """Return a bound on `changes` ``(N, A)`` that 90% of episodes and 99% of steps never exceed.

    A gripper's one jump in each episode counts, as does one episode's sustained speed. A rare outlier does not.
    """
    magnitudes = np.abs(changes)
    maxima = np.maximum.reduceat(magnitudes, np.union1d(starts, np.arange(0, len(changes), SEGMENT_LENGTH)))
    bound = np.maximum(np.quantile(maxima, 0.9, 0, method="lower"), np.quantile(magnitudes, 0.99, 0, method="lower"))
    return np.minimum(MAX_STEP_FACTOR * bound, maxima.max(0))


def list_rotation_dims(features: FeatureSpec) -> list[tuple[str, list[int]]]:
    """Return `DatasetStatistics.rotation_dims` for the actions of `features`."""
    geometry = features.action_geometry
    rotation_dims = [("degrees" if dim in (geometry.degrees or ()) else "radians", [dim]) for dim in geometry.angles]
    for rotation in geometry.rotations:
        dims = list(rotation.columns)
        if len(dims) == 4 or rotation.form == "rotvec":
            rotation_dims.append(("quaternion" if len(dims) == 4 else "rotvec", dims))
        else:
            rotation_dims += [("degrees" if rotation.form.endswith("degrees") else "radians", [dim]) for dim in dims]
    return rotation_dims


def _compute_feature_range(demos: Demonstrations, index: int, initial_frames: Array) -> FeatureRange:
    selector = demos.observations[index]
    values = demos.features[selector.name].reshape(len(demos.actions), -1)
    names = demos.source.feature(selector.key).names
    low, high = _compute_robust_range(values)
    return FeatureRange(
        low=low.tolist(),
        high=high.tolist(),
        min_norm=float(np.linalg.norm(values, axis=1).min()),
        names=[names[dim] for dim in selector.indices] if names else None,
        start_low=initial_frames.min(0).ravel().tolist(),
        start_high=initial_frames.max(0).ravel().tolist(),
    )


def list_instructions(data: Dataset) -> tuple[str, ...]:
    return tuple(filter(None, data.list_tasks()))[:MAX_INSTRUCTIONS]


def _reduce_elementwise(reduce: Callable[[float, float], float], first: Any, second: Any) -> Any:
    return first and second and list(map(reduce, first, second))


def _merge_ranges(first: FeatureRange, second: FeatureRange) -> FeatureRange:
    return FeatureRange(
        low=_reduce_elementwise(min, first.low, second.low),
        high=_reduce_elementwise(max, first.high, second.high),
        min_norm=min(first.min_norm, second.min_norm),
        names=first.names or second.names,
        start_low=_reduce_elementwise(min, first.start_low, second.start_low),
        start_high=_reduce_elementwise(max, first.start_high, second.start_high),
    )


def merge_statistics(first: DatasetStatistics, second: DatasetStatistics) -> DatasetStatistics:
    """Return statistics that cover both datasets. Names, measurements and rotations of `first` take precedence."""
    vectors = second.vectors | first.vectors
    for name in first.vectors.keys() & second.vectors.keys():
        vectors[name] = _merge_ranges(first.vectors[name], second.vectors[name])
    # A tracking error is meaningful only relative to the measurement that is kept.
    max_tracking_error = [
        max(first_error, second_error)
        if first_source == second_source
        else first_error
        if first_source
        else second_error
        for first_error, first_source, second_error, second_source in zip(
            first.max_tracking_error, first.measured_by, second.max_tracking_error, second.measured_by, strict=True
        )
    ]
    return DatasetStatistics(
        low=_reduce_elementwise(min, first.low, second.low),
        high=_reduce_elementwise(max, first.high, second.high),
        max_step=_reduce_elementwise(max, first.max_step, second.max_step),
        max_tracking_error=max_tracking_error,
        measured_by=[
            source or fallback for source, fallback in zip(first.measured_by, second.measured_by, strict=True)
        ],
        vectors=vectors,
        rotation_dims=first.rotation_dims,
        thumbnails={
            key: first.thumbnails.get(key, []) + second.thumbnails.get(key, [])
            for key in first.thumbnails | second.thumbnails
        },
        instructions=list(dict.fromkeys(first.instructions + second.instructions))[:MAX_INSTRUCTIONS],
        arcs=_merge_arcs(first, second),
    )


def _merge_arcs(first: DatasetStatistics, second: DatasetStatistics) -> list[tuple[int, float, float]]:
    periods = {dims[0]: PERIODS[unit] for unit, dims in first.rotation_dims if unit in PERIODS}
    second_arcs = {dim: (start, end) for dim, start, end in second.arcs}
    merged = []
    for dim, start, end in first.arcs:
        arc = np.array(second_arcs.get(dim, (second.low[dim], second.high[dim])))
        arc += wrap_angles(arc.mean(), (start + end) / 2, periods[dim]) - arc.mean()
        merged.append((dim, min(start, float(arc[0])), max(end, float(arc[1]))))
    return merged
