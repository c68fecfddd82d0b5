"""The observations and actions of a policy, resolved against a dataset. Needs no torch."""

import math
from dataclasses import dataclass, replace

from deftly.data.selectors import Selector
from deftly.specs import ActionDim
from deftly.transforms.sensor_spec import SensorSpec

Columns = tuple[int, ...]


@dataclass(frozen=True)
class Rotation:
    """The rotation of a pose, in the data's representation."""

    columns: Columns
    form: str
    """``xyzw``, ``wxyz``, ``rotvec``, or Euler axes such as ``xyz`` and ``ZYX-degrees``."""
    reference: "Rotation | None" = None
    """The observed rotation that an action's is predicted relative to."""


@dataclass(frozen=True)
class Geometry:
    """The declared meaning of some columns of a vector. Quaternions are listed in xyzw order."""

    angles: Columns = ()
    points: tuple[Columns, ...] = ()
    vectors: tuple[Columns, ...] = ()
    poses: tuple[Columns, ...] = ()
    rotations: tuple[Rotation, ...] = ()
    """Those of actions, and observed ones that are not part of `poses`."""
    degrees: Columns | None = None
    """The `angles` that are in degrees. The others are in radians."""

    def get_period(self, column: int) -> float:
        """Return one full turn, in the unit of the angle in `column`."""
        return 360.0 if column in (self.degrees or ()) else 2 * math.pi

    @property
    def periods(self) -> dict[int, float]:
        """`get_period` of each of the `angles`."""
        return {column: self.get_period(column) for column in self.angles}

    @property
    def rotation_columns(self) -> Columns:
        """The columns of all `rotations`."""
        return tuple(column for rotation in self.rotations for column in rotation.columns)


@dataclass(frozen=True)
class TerminalStateFeature:
    """The input ``tanh((state[column] - center) / width)``, where the demonstrations end near `center`."""

    column: int
    center: float
    width: float


@dataclass(frozen=True)
class Offset:
    """The inputs ``d`` and ``tanh(d / width)``, where ``d = state[target] - state[origin]``."""

    target: Columns
    origin: Columns
    width: float


@dataclass(frozen=True)
class FeatureSpec:
    """A `FeatureConfig` resolved against a dataset.

    The *state* is every vector observation, flattened and concatenated in order; a column is an index into it.
    """

    observations: tuple[Selector, ...]
    action: Selector
    actions: tuple[ActionDim, ...]
    rate: float | None
    state_geometry: Geometry
    action_geometry: Geometry
    frame: Columns | None
    relative_state_indices: tuple[int | None, ...]
    """For each action dimension, the state column that it is predicted as an offset from."""
    measured_state_indices: tuple[int | None, ...]
    """For each action dimension, the state column that measures the same quantity."""
    history_dropout: float
    terminal_state_features: tuple[TerminalStateFeature, ...] = ()
    velocities: tuple[tuple[int, float], ...] = ()
    """State columns whose change over the history is also a feature, each with its RMS step."""
    state_noise: float = 0.0
    sensors: tuple[SensorSpec, ...] = ()
    noise_samples: int = 1
    uses_so3: bool = False
    """Whether rotations are generated as elements of SO(3)."""
    offsets: tuple[Offset, ...] | None = None
    ignored: Columns | None = None
    angle_centers: tuple[float, ...] | None = None
    """For each action dimension, a constant that it is predicted as an offset from: 0, except for absolute angles."""
    kinds_declared: bool | None = None
    """None in the runs of release 0.1.0, whose action kinds may have been inferred from values."""

    def exclude_columns(self, columns: Columns) -> "FeatureSpec":
        """Return the spec without the features of these state `columns`, except their declared geometry."""
        if not columns:
            return self
        ignored = {*columns, *(self.ignored or ())}
        angles = tuple(column for column in self.state_geometry.angles if column not in ignored)
        terminal_features = tuple(feature for feature in self.terminal_state_features if feature.column not in ignored)
        offsets = tuple(offset for offset in self.offsets or () if ignored.isdisjoint((*offset.target, *offset.origin)))
        return replace(
            self,
            ignored=tuple(sorted(ignored)),
            state_geometry=replace(self.state_geometry, angles=angles),
            terminal_state_features=terminal_features,
            velocities=tuple((column, step) for column, step in self.velocities if column not in ignored),
            offsets=offsets or None,
        )

    @property
    def text_sensor(self) -> SensorSpec | None:
        return next((sensor for sensor in self.sensors if sensor.input_kind == "text"), None)

    @property
    def has_visual_sensors(self) -> bool:
        """Whether any sensor is a camera, a depth map or a point cloud."""
        return any(sensor.input_kind != "text" for sensor in self.sensors)

    @property
    def observation_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one frame of each observation, as callers pass it."""
        vectors = {selector.name: selector.shape for selector in self.observations}
        return vectors | {sensor.name: sensor.shape for sensor in self.sensors}

    @property
    def non_rotation_dims(self) -> list[int]:
        """The action dimensions that are not part of a rotation."""
        rotation_dims = self.action_geometry.rotation_columns
        return [dim for dim in range(len(self.actions)) if dim not in rotation_dims]

    @property
    def state_dim(self) -> int:
        return sum(len(selector.indices) for selector in self.observations)

    @property
    def generated_dim(self) -> int:
        """The size of one generated action: `non_rotation_dims`, then each rotation."""
        return len(self.non_rotation_dims) + (4 if self.uses_so3 else 6) * len(self.action_geometry.rotations)
