"""Parses and validates the declared geometry of the features, and the task's symmetries. Needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from deftly.data.dataset import ACTION
from deftly.data.selectors import parse_selector
from deftly.data.symmetry import split_symmetry
from deftly.errors import require
from deftly.features.config import FeatureConfig, InputConfig
from deftly.features.demonstrations import Demonstrations
from deftly.specs import Array
from deftly.transforms.feature_spec import Columns, Geometry, Rotation
from deftly.transforms.sensor_spec import SensorSpec

MAX_RADIANS = 50.0
DEGREES_SUFFIX = ":degrees"
_POSE_PATTERN = re.compile(r"(.*):(xyzw|wxyz|rotvec|(?!.?(.)\3)(?:[xyz]{3}|[XYZ]{3})(?:-degrees)?)", re.DOTALL)


class Pose(NamedTuple):
    position: Columns
    """Of a planar pose, it includes the angle."""
    rotation: Rotation | None

    @property
    def columns(self) -> Columns | None:
        """Its entry in `Geometry.poses`, or None if it cannot be a reference frame."""
        if self.rotation is None:
            return self.position
        columns = self.rotation.columns
        orders = {"xyzw": (*self.position, *columns), "wxyz": (*self.position, *columns[1:], columns[0])}
        return orders.get(self.rotation.form)


class ColumnIndex:
    """Resolves selectors to columns of the state or of the action. `labels` has the name of each state column."""

    def __init__(self, demos: Demonstrations) -> None:
        self.shapes = {key: values.shape[1:] for key, values in demos.features.items()}
        self.labels: list[str] = []
        self.offsets = {ACTION: 0}
        for selector in demos.observations:
            self.offsets[selector.name] = len(self.labels)
            self.labels += [f"{selector.name}[{dim}]" for dim in range(len(selector.indices))]

    def resolve_selector(self, text: str) -> tuple[bool, Columns]:
        """Return whether `text` selects from the action, and its columns."""
        selector = parse_selector(text, self.shapes)
        return selector.key == ACTION, tuple(self.offsets[selector.key] + dim for dim in selector.indices)

    def resolve_state_columns(self, texts: Sequence[str], option: str) -> Columns:
        """Return the state columns of all `texts`. An error message names `option`."""
        require(
            not self.resolve_groups(texts, action=True),
            f"--{option} takes parts of the observations, not of the action.",
        )
        return tuple(chain.from_iterable(self.resolve_groups(texts, action=False)))

    def resolve_groups(self, texts: Sequence[str], action: bool) -> tuple[Columns, ...]:
        """Return the columns of each of `texts` that selects from the action if `action`, or else from the state."""
        return tuple(columns for is_action, columns in map(self.resolve_selector, texts) if is_action == action)

    def resolve_poses(self, texts: Sequence[str], action: bool) -> list[Pose]:
        """Like `resolve_groups`, for selectors that may end in a rotation's representation."""
        poses = []
        for text in texts:
            match = _POSE_PATTERN.fullmatch(text)
            form = match[2] if match else None
            is_action, columns = self.resolve_selector(match[1] if match else text)
            require(
                len(columns) == (3 if form is None else 7 if form in ("xyzw", "wxyz") else 6),
                f"The pose {text!r} has {len(columns)} dimensions. Give 3 (x, y, angle); 7 (position, quaternion) "
                "followed by the quaternion's order, :xyzw or :wxyz; or 6 followed by :rotvec or Euler axes.",
            )
            require(form or not is_action, f"{text!r}: declare a planar action with --points and --angles.")
            if is_action == action:
                poses.append(Pose(columns[:3], Rotation(columns[3:], form) if form else None))
        return poses


def resolve_geometry(
    index: ColumnIndex, demos: Demonstrations, config: FeatureConfig
) -> tuple[Columns | None, Geometry, Geometry]:
    """Return the reference frame's columns, the state's geometry and the action's, validated against `demos`."""
    frame_poses = index.resolve_poses(config.list_frames(), action=False)
    require(
        not frame_poses or frame_poses[0].columns,
        "--frame must be an observed pose that is planar or has a quaternion.",
    )
    frame = frame_poses[0].columns if frame_poses else None
    state_poses = [*index.resolve_poses(config.poses, action=False), *frame_poses]
    action_poses = index.resolve_poses(config.poses, action=True)
    state_geometry = _build_geometry(index, config, state_poses, frame, action=False)
    action_geometry = _build_geometry(index, config, action_poses, frame, action=True)
    require(
        action_geometry.rotations or not config.rotations,
        "--rotations needs an action in --poses, such as action[0:7]:xyzw.",
    )
    for column in state_geometry.angles:
        max_magnitude = np.abs(demos.states[:, column]).max()
        require(
            max_magnitude < MAX_RADIANS or column in (state_geometry.degrees or ()),
            f"{index.labels[column]} reaches {max_magnitude:.0f}, which is not radians. For degrees, add :degrees.",
        )
    for pose in state_poses:
        _validate_rotation(pose, demos.states, index.labels[pose.position[0]])
    for pose in action_poses:
        _validate_rotation(pose, demos.actions, f"action[{pose.position[0]}]")
    return frame, state_geometry, action_geometry


def _build_geometry(
    index: ColumnIndex, config: FeatureConfig, declared_poses: list[Pose], frame: Columns | None, action: bool
) -> Geometry:
    poses = () if action else tuple(dict.fromkeys(pose.columns for pose in declared_poses if pose.columns))
    split_poses = [pose for pose in dict.fromkeys(declared_poses) if action or not pose.columns]
    rotations = tuple(pose.rotation for pose in split_poses if pose.rotation)
    points = (*index.resolve_groups(config.points, action), *(pose.position for pose in split_poses))
    vectors = index.resolve_groups(config.vectors, action)
    sizes = {len(group) for group in (*points, *vectors)} | {2 if len(pose) == 3 else 3 for pose in poses}
    require(sizes <= {2, 3}, "Each of --points and --vectors must have 2 or 3 dimensions.")
    if frame is not None:
        size = 2 if len(frame) == 3 else 3
        require(sizes <= {size}, f"The frame is {size}-dimensional, so all points, vectors and poses must be too.")
    degree_texts = [text.removesuffix(DEGREES_SUFFIX) for text in config.angles if text.endswith(DEGREES_SUFFIX)]
    radian_texts = [text for text in config.angles if not text.endswith(DEGREES_SUFFIX)]
    degrees = set(chain(*index.resolve_groups(degree_texts, action)))
    radians = set(chain(*index.resolve_groups(radian_texts, action))) | {pose[2] for pose in poses if len(pose) == 3}
    require(degrees.isdisjoint(radians), "An angle is declared both in degrees and in radians.")
    geometry = Geometry(
        tuple(sorted(radians | degrees)), points, vectors, poses, rotations, tuple(sorted(degrees)) or None
    )
    if action:
        dims = list(chain(geometry.angles, geometry.rotation_columns, *points, *vectors))
        require(len(set(dims)) == len(dims), "An action dimension is in more than one angle, point, vector or pose.")
    return geometry


def _validate_rotation(pose: Pose, values: Array, label: str) -> None:
    if pose.rotation is not None:
        components = values[:, pose.rotation.columns]
        if components.shape[1] == 4:
            has_unit_norm = np.allclose(np.linalg.norm(components, axis=1), 1, atol=0.05)
            require(has_unit_norm, f"The pose that starts at {label} does not end in a unit quaternion.")
        max_magnitude = np.abs(components).max()
        require(
            pose.rotation.form.endswith("degrees") or max_magnitude < 4 * np.pi,
            f"The pose that starts at {label} rotates by up to {max_magnitude:.0f}, which is not radians. "
            "For Euler angles in degrees, add -degrees to the axes.",
        )


def resolve_declared_rotations(
    index: ColumnIndex, config: FeatureConfig, relative_indices: Sequence[int | None]
) -> list[Rotation]:
    """Return the rotation of each action pose. If its position is relative to an observed pose, so is the rotation."""
    state_poses = index.resolve_poses([*config.poses, *config.list_frames()], action=False)
    rotations = []
    for pose in dict.fromkeys(index.resolve_poses(config.poses, action=True)):
        assert pose.rotation is not None
        columns = {relative_indices[dim] for dim in pose.position}
        references = (state_pose.rotation for state_pose in state_poses if columns.intersection(state_pose.position))
        rotations.append(replace(pose.rotation, reference=next(references, None)))
    return rotations


def resolve_sensor_symmetries(
    index: ColumnIndex, config: InputConfig, sensors: Sequence[SensorSpec]
) -> tuple[list[str], list[SensorSpec]]:
    """Return the symmetries without their image flips, and `sensors` with `flips` and `origin` set."""
    visual_names = [sensor.name for sensor in sensors if not sensor.is_instruction]
    require(
        not (config.features.symmetries and any(sensor.modality.kind == "text" for sensor in sensors)),
        "--symmetries cannot be used with an instruction, since a symmetry could change its meaning.",
    )
    symmetries = [split_symmetry(text, visual_names) for text in config.features.symmetries]
    origin = None
    if config.sensors.cloud_origin is not None:
        is_action, origin = index.resolve_selector(config.sensors.cloud_origin)
        require(not is_action and len(origin) == 3, "--cloud-origin must be three observed dimensions.")
        require(any(sensor.is_cloud for sensor in sensors), "--cloud-origin needs a point cloud in --obs.")
    n_obs = config.horizons.n_obs
    resolved_sensors = []
    for sensor in sensors:
        require(sensor.frames <= n_obs, f"sensor_frames ({sensor.frames}) cannot be more than n_obs ({n_obs}).")
        camera_name = (config.sensors.goal or "") if sensor.is_goal else sensor.name
        flips = tuple(flips_by_name[camera_name] for _, flips_by_name in symmetries)
        require(
            not any(flips) or not (sensor.is_cloud or sensor.is_frozen),
            f"{sensor.name!r} cannot be flipped: only images and depth maps with a trainable encoder can.",
        )
        require(
            not any("transpose" in flip for flip in flips) or sensor.shape[0] == sensor.shape[1],
            f"{sensor.name!r} is not square, so it cannot be transposed.",
        )
        resolved_sensors.append(replace(sensor, flips=flips, origin=origin if sensor.is_cloud else None))
    return [text for text, _ in symmetries], resolved_sensors
