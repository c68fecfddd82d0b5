"""Resolves the feature options against the data, and describes what was inferred. Needs no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from deftly.data.action_kinds import list_rate_dims
from deftly.data.dataset import Dataset
from deftly.data.keys import is_auxiliary_key
from deftly.data.selectors import KEY_SEPARATOR, parse_selector
from deftly.errors import require
from deftly.features import auto_config
from deftly.features.auto_rotations import (
    add_wraparounds,
    describe_wraparound,
    find_angle_centers,
    find_tracked_angles,
    find_tracking_rotation,
    find_undeclared_wraparounds,
)
from deftly.features.config import FeatureConfig, InputConfig
from deftly.features.declarations import (
    ColumnIndex,
    resolve_declared_rotations,
    resolve_geometry,
    resolve_sensor_symmetries,
)
from deftly.features.demonstrations import Demonstrations
from deftly.specs import ActionDim, Array
from deftly.transforms.discrete import is_discrete
from deftly.transforms.feature_spec import Columns, FeatureSpec, Offset
from deftly.transforms.sensor_spec import TASK, SensorSpec
from deftly_runtime.kinds import KINDS, apply_kinds, find_kind_by_name
from deftly_runtime.rotations import wrap_angles

MIN_ARM_JOINT_COUNT = 6
DEFAULT_NOISE_SAMPLES = 8
MAX_OFFSET_POINTS = 16
OFFSET_WIDTH = 0.25
"""`Offset.width`, in standard deviations of the position that varies most."""


def resolve_features(
    data: Dataset, demos: Demonstrations, config: InputConfig, sensors: Sequence[SensorSpec]
) -> tuple[FeatureSpec, Demonstrations, list[str]]:
    """Resolve the options `config` against the training episodes `demos` of `data`.

    Returns:
        The feature spec, `demos` with one copy appended for each symmetry, and notes on what was inferred.

    Raises:
        InputError: If an option is invalid, or contradicts the data.
    """
    options = config.features
    all_demos, demos = demos, demos.sample
    index = ColumnIndex(demos)
    symmetries, sensors = resolve_sensor_symmetries(index, config, sensors)
    spec = _build_declared_spec(data, demos, index, config, sensors)
    base_columns = _resolve_base_action(data, index, options.base_action, len(spec.actions))
    ignored_columns = index.resolve_state_columns(options.ignore, "ignore")

    spec, wraparound_notes = _infer_wraparounds(spec, demos, index, ignored_columns)
    spec = _infer_measured_indices(spec, data, demos, base_columns)
    spec = _resolve_relative_indices(spec, demos, index, options.relative, base_columns)
    spec = _resolve_relative_rotations(spec, demos, index, options)
    notes = [*_describe_observations(spec, data, options), *_describe_actions(spec, index.labels), *wraparound_notes]
    spec = _apply_reference_frame(spec)
    centers = find_angle_centers(spec.action_geometry, demos.actions, spec.relative_state_indices)
    spec = replace(spec, angle_centers=centers)

    demos = _append_symmetric_copies(all_demos, symmetries, spec)
    spec = _infer_state_features(spec, demos.sample, options).exclude_columns(ignored_columns)
    require(len(spec.ignored or ()) < max(spec.state_dim, 1), "--ignore leaves no vector. Leave them out of --obs.")
    return spec, demos, [*notes, *_describe_state_features(spec, index.labels)]


def _build_declared_spec(
    data: Dataset, demos: Demonstrations, index: ColumnIndex, config: InputConfig, sensors: Sequence[SensorSpec]
) -> FeatureSpec:
    """Return the spec that the options and the metadata declare, before anything is inferred."""
    options = config.features
    frame, state_geometry, action_geometry = resolve_geometry(index, demos, options)
    dims = _resolve_action_dims(data, demos, index, options)
    has_visual_sensors = any(sensor.modality.kind != "text" for sensor in sensors)
    return FeatureSpec(
        observations=demos.observations,
        action=demos.action,
        actions=dims,
        rate=options.rate or data.rate,
        state_geometry=state_geometry,
        action_geometry=action_geometry,
        frame=frame,
        relative_state_indices=(None,) * len(dims),
        measured_state_indices=(None,) * len(dims),
        history_dropout=options.history_dropout,
        sensors=tuple(sensors),
        noise_samples=config.sensors.noise_samples or (DEFAULT_NOISE_SAMPLES if has_visual_sensors else 1),
        uses_so3=options.rotations == "so3",
        offsets=_resolve_offsets(index, options.offsets, demos.states),
        kinds_declared=True,
    )


def _resolve_action_dims(
    data: Dataset, demos: Demonstrations, index: ColumnIndex, options: FeatureConfig
) -> tuple[ActionDim, ...]:
    dataset_dims = data.action_dims(demos.action.key)
    dims = [dataset_dims[dim] for dim in demos.action.indices]
    overrides: dict[str, Any] = {"name": options.action_names, "unit": options.action_units}
    for field, values in overrides.items():
        if values:
            values = values * len(dims) if len(values) == 1 and field != "name" else values
            require(
                len(values) == len(dims), f"--action-{field}s has {len(values)} entries for {len(dims)} dimensions."
            )
            dims = [replace(dim, **{field: value}) for dim, value in zip(dims, values, strict=True)]
    if options.action_names:
        dims = [replace(dim, kind=find_kind_by_name(dim.name)) if dim.kind == "unknown" else dim for dim in dims]
    dims = list(apply_kinds(dims, options.action_kinds))
    for pose in index.resolve_poses(options.poses, action=True):  # a rotation has the kind of its position
        for dim in pose.rotation.columns if pose.rotation else ():
            if dims[dim].kind == "unknown":
                dims[dim] = replace(dims[dim], kind=dims[pose.position[0]].kind)
    return tuple(dims)


def _resolve_offsets(index: ColumnIndex, texts: Sequence[str], states: Array) -> tuple[Offset, ...] | None:
    points = [index.resolve_state_columns([text], "offsets") for text in texts]
    require(
        not points or (2 <= len(points) <= MAX_OFFSET_POINTS and len(set(map(len, points))) == 1),
        f"--offsets takes 2 to {MAX_OFFSET_POINTS} observed positions, all of one size.",
    )
    std = max((float(np.sqrt(states[:, point].var(0).mean())) for point in points), default=0.0)
    return tuple(Offset(*pair, OFFSET_WIDTH * std or 1.0) for pair in combinations(points, 2)) or None


def _resolve_base_action(data: Dataset, index: ColumnIndex, text: str | None, action_dim: int) -> Columns:
    """Return the state columns that hold --base-action, if it is set."""
    columns = index.resolve_selector(parse_selector(text, data.shapes | index.shapes).name)[1] if text else ()
    require(
        len(columns) in (0, action_dim),
        f"--base-action has {len(columns)} dimensions, but the action has {action_dim}.",
    )
    return columns


def _infer_wraparounds(
    spec: FeatureSpec, demos: Demonstrations, index: ColumnIndex, ignored_columns: Columns
) -> tuple[FeatureSpec, list[str]]:
    """Add the undeclared angles and rotations to both geometries, and return a note for each."""
    rate_dims = list_rate_dims(spec.actions)
    state_wraparounds = find_undeclared_wraparounds(spec.state_geometry, demos.states, demos.ends, ignored_columns)
    action_wraparounds = find_undeclared_wraparounds(spec.action_geometry, demos.actions, demos.ends, rate_dims)
    state_geometry = add_wraparounds(spec.state_geometry, state_wraparounds)
    action_geometry = add_wraparounds(spec.action_geometry, action_wraparounds)
    tracked_angles = find_tracked_angles(state_geometry, action_geometry, demos.states, demos.actions, rate_dims)
    action_geometry = add_wraparounds(action_geometry, tracked_angles)
    action_names = [dim.name for dim in spec.actions]
    notes = [describe_wraparound(wraparound, index.labels) for wraparound in state_wraparounds]
    notes += [describe_wraparound(wraparound, action_names) for wraparound in (*action_wraparounds, *tracked_angles)]
    return replace(spec, state_geometry=state_geometry, action_geometry=action_geometry), notes


def _infer_measured_indices(
    spec: FeatureSpec, data: Dataset, demos: Demonstrations, base_columns: Columns
) -> FeatureSpec:
    """Set `measured_state_indices`. A base action is not a measurement, nor is the placeholder of an empty state."""
    state_names = [
        names[dim] if (names := data.feature(selector.key).names) else None
        for selector in demos.observations
        for dim in selector.indices
    ]
    same_name_columns = [state_names.index(dim.name) if dim.name in state_names else None for dim in spec.actions]
    states = demos.states
    if base_columns or not demos.observations:
        states = np.where(np.isin(np.arange(states.shape[1]), base_columns or 0), 1e30, states)
    columns = list(
        auto_config.find_tracked_columns(states, demos.actions, spec.action_geometry.periods, same_name_columns)
    )
    for dim, column in enumerate(columns):  # a wrapped angle does not determine the position of a multi-turn joint
        if column in spec.state_geometry.angles and dim not in spec.action_geometry.angles:
            max_error = np.abs(demos.states[:, column] - demos.actions[:, dim]).max()
            columns[dim] = None if max_error > spec.state_geometry.get_period(column) / 2 else column
    return replace(spec, measured_state_indices=tuple(columns))


def _resolve_relative_indices(
    spec: FeatureSpec, demos: Demonstrations, index: ColumnIndex, relative: Sequence[str], base_columns: Columns
) -> FeatureSpec:
    """Set `relative_state_indices` from the entries of --relative."""
    indices: list[int | None] = [None] * len(spec.actions)
    if "auto" in relative:
        # The state that tracks a delta or a velocity is a rate too, and an offset from it would accumulate.
        rate_dims = list_rate_dims(spec.actions)
        measured = [None if dim in rate_dims else column for dim, column in enumerate(spec.measured_state_indices)]
        candidates: Sequence[int | None] = base_columns or measured
        indices = [None if is_discrete(demos.actions[:, dim]) else column for dim, column in enumerate(candidates)]
    for text in relative:
        if text not in ("auto", "none"):
            left, _, right = text.partition("=")
            require(right, f"Cannot parse --relative {text!r}. Write auto, none, or action[0:2]=state[0:2].")
            is_left_action, dims = index.resolve_selector(left)
            is_right_action, columns = index.resolve_selector(right)
            require(
                is_left_action and not is_right_action and len(dims) == len(columns),
                f"--relative {text!r} must pair part of the action with an observed part of the same size.",
            )
            for dim, column in zip(dims, columns, strict=True):
                indices[dim] = column
    return replace(spec, relative_state_indices=tuple(indices))


def _resolve_relative_rotations(
    spec: FeatureSpec, demos: Demonstrations, index: ColumnIndex, options: FeatureConfig
) -> FeatureSpec:
    """Set the `reference` of each action rotation, which is relative as a whole and never by component."""
    rotations = resolve_declared_rotations(index, options, spec.relative_state_indices)
    measured_indices = list(spec.measured_state_indices)
    for rotation in spec.action_geometry.rotations[len(rotations) :]:  # the inferred ones
        measurement = None
        if not options.base_action:
            measurement = find_tracking_rotation(rotation, spec.state_geometry, demos.states, demos.actions)
        rotations.append(replace(rotation, reference=measurement if "auto" in options.relative else None))
        for component, dim in enumerate(rotation.columns):
            measured_indices[dim] = measurement.columns[component] if measurement else None
    geometry = replace(spec.action_geometry, rotations=tuple(rotations))
    relative_indices = tuple(
        None if dim in geometry.rotation_columns else column for dim, column in enumerate(spec.relative_state_indices)
    )
    return replace(
        spec,
        action_geometry=geometry,
        relative_state_indices=relative_indices,
        measured_state_indices=tuple(measured_indices),
    )


def _apply_reference_frame(spec: FeatureSpec) -> FeatureSpec:
    """Make each absolute action point relative to the origin of `spec.frame`, if there is one."""
    indices = list(spec.relative_state_indices)
    for point in spec.action_geometry.points:
        for dim, column in zip(point, spec.frame or (), strict=False):
            if indices[dim] is None:
                indices[dim] = column
    return replace(spec, relative_state_indices=tuple(indices))


def _append_symmetric_copies(demos: Demonstrations, symmetries: Sequence[str], spec: FeatureSpec) -> Demonstrations:
    """Apply `symmetries`, and wrap the copies' action angles into the range that the robot expects."""
    augmented = demos.with_symmetries(symmetries)
    copied_actions = augmented.actions[len(demos.actions) :]
    for dim, period in spec.action_geometry.periods.items():
        midpoint = (demos.sample.actions[:, dim].min() + demos.sample.actions[:, dim].max()) / 2
        copied_actions[:, dim] = wrap_angles(copied_actions[:, dim], midpoint, period)
    return augmented


def _infer_state_features(spec: FeatureSpec, demos: Demonstrations, options: FeatureConfig) -> FeatureSpec:
    """Set `velocities`, `terminal_state_features` and `state_noise`."""
    states = demos.states
    geometry = spec.state_geometry
    joint_columns = {column for column in spec.measured_state_indices if column is not None}
    velocities = auto_config.find_slow_columns(
        states, demos.ends, sorted(joint_columns.difference(geometry.rotation_columns)), geometry.periods
    )
    terminal_features = (
        auto_config.find_terminal_state_features(states, demos.ends, geometry.periods)
        if options.terminal_state_features
        else ()
    )
    # If only many joints are observed, a configuration identifies its episode, which the network then memorizes.
    observes_only_arm = (
        len(velocities) >= MIN_ARM_JOINT_COUNT
        and joint_columns.issuperset(np.flatnonzero(np.ptp(states, axis=0)).tolist())
        and not spec.sensors
    )
    state_noise = float(observes_only_arm) if options.state_noise is None else options.state_noise
    return replace(spec, terminal_state_features=terminal_features, velocities=velocities, state_noise=state_noise)


def _describe_observations(spec: FeatureSpec, data: Dataset, options: FeatureConfig) -> Iterator[str]:
    keys = [selector.key for selector in (*spec.observations, spec.action)] + [sensor.key for sensor in spec.sensors]
    keys += [part.partition("[")[0] for part in spec.action.key.split(KEY_SEPARATOR)]
    used_keys = {data.aliases.get(key, key) for key in keys}
    unused = ", ".join(key for key in data.shapes if key not in used_keys and not is_auxiliary_key(key))
    vectors = [f"{selector.name} {selector.shape}" for selector in spec.observations]
    observed = ", ".join([*vectors, *map(_describe_sensor, spec.sensors)])
    yield f"Observing {observed}." + (f" Not used: {unused}." if unused else "")
    if (count := len(data.list_tasks())) > 1 and TASK not in keys and not options.obs:
        yield f"The episodes have {count} instructions, which the policy observes only with --obs {TASK}."


def _describe_sensor(sensor: SensorSpec) -> str:
    if sensor.modality.kind == "text":
        return f"{sensor.name} (text, through {sensor.model.name if sensor.model else sensor.encoder})"
    bounds = f" within {', '.join(f'{bound:.3g}' for bound in sensor.bounds)}" if sensor.bounds else ""
    return f"{sensor.name} {sensor.shape} (as {sensor.preprocessed_shape}{bounds}, through {sensor.encoder})"


def _describe_actions(spec: FeatureSpec, labels: list[str]) -> Iterator[str]:
    indices = spec.relative_state_indices
    if pairs := [f"action[{dim}] to {labels[column]}" for dim, column in enumerate(indices) if column is not None]:
        summary = ", ".join(pairs[:6]) + f" and {len(pairs) - 6} more" * (len(pairs) > 6)
        yield f"Actions are predicted relative to the state: {summary} (--relative none turns it off)."
    else:
        yield "No action is predicted relative to the state."
    names_by_kind = {kind: [dim.name for dim in spec.actions if dim.kind == kind] for kind in KINDS}
    if declared := [f"{', '.join(names)}: {kind}" for kind, names in names_by_kind.items() if names]:
        yield f"Action kinds: {'; '.join(declared)}."
    if unknown := [dim.name for dim in spec.actions if dim.kind == "unknown"]:
        yield f"The kind of {', '.join(unknown)} is unknown. To drive a robot, declare it with --action-kinds."


def _describe_state_features(spec: FeatureSpec, labels: list[str]) -> Iterator[str]:
    if features := spec.terminal_state_features:
        centers = ", ".join(f"{labels[feature.column]} = {feature.center:.4g}" for feature in features)
        yield (
            f"The demonstrations end near {centers}; the offset from there is an input too "
            "(--no-terminal-state-features turns it off)."
        )
    if spec.velocities:
        yield "The joints move little per step, so their velocities are inputs too."
    if spec.state_noise:
        yield f"Training adds noise to the state, against memorizing episodes (--state-noise {spec.state_noise:g})."
    if spec.rate is None:
        yield "The control rate is unknown; record it with --rate."
