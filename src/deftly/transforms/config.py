"""Transforms as components, and the options that select them. Needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from deftly.errors import require, require_range
from deftly.registry import create_component, format_component, register_component
from deftly.specs import Array
from deftly.transforms.discrete import is_discrete
from deftly.transforms.feature_spec import FeatureSpec
from deftly.transforms.waypoints import replace_with_waypoints

if TYPE_CHECKING:
    from deftly.transforms.base import Transform


class TransformShape(NamedTuple):
    """What a transform is built for."""

    features: FeatureSpec
    """`features.observation_shapes` and `features.actions` describe a batch."""
    horizon: int


class TransformConfig(Protocol):
    """A component of the kind ``transform``.

    One that changes the training targets of whole episodes also defines ``relabel_actions(actions, ends, features)``.
    """

    def build_module(self, shape: TransformShape) -> "Transform": ...


@register_component("transform", "spline")
@dataclass(frozen=True)
class SplineConfig:
    control_points: int

    def build_module(self, shape: TransformShape) -> "Transform":
        from deftly.transforms.spline import SplineTransform

        return SplineTransform(shape, self.control_points)


@register_component("transform", "waypoints")
@dataclass(frozen=True)
class WaypointConfig:
    tolerance: float
    """In standard deviations of the actions."""
    max_interval: int
    """The most steps between two waypoints."""

    def __post_init__(self) -> None:
        require_range("waypoints", self.tolerance, 0, 1)
        require_range("max_interval", self.max_interval, 1, 512)

    def relabel_actions(self, actions: Array, ends: Array, features: FeatureSpec) -> Array:
        """Return `actions` ``(N, A)`` with each replaced by the next waypoint of its episode."""
        names = ", ".join(
            dim.name
            for dim, column, values in zip(features.actions, features.measured_state_indices, actions.T, strict=True)
            if dim.kind != "position" and (dim.is_rate or column is None) and not is_discrete(values)
        )
        require(not names, f"Waypoints are positions, and {names} is not known to be one (--action-kinds).")
        return replace_with_waypoints(actions, ends, self.tolerance, self.max_interval)

    def build_module(self, shape: TransformShape) -> "Transform":
        from deftly.transforms.base import Transform

        return Transform()


@dataclass(frozen=True)
class TransformListConfig:
    """Transforms of observations and actions, before the built-in normalization."""

    spline_control_points: int | None = None
    """Make each chunk a cubic B-spline with this many control points, so that it is smooth. Grippers still switch."""
    waypoints: float | None = None
    """Replace each position command by the next of a few waypoints, which follow the path to within this many
    standard deviations, such as 0.05."""
    transforms: tuple[str, ...] = ()
    """Registered transforms, in order, each as NAME or NAME(OPTION=VALUE)."""

    def resolve_transforms(self, horizon: int, n_executed: int) -> tuple[str, ...]:
        """Return the specifier of every transform that the options select."""
        components: list[object] = []
        if self.spline_control_points is not None:
            components.append(SplineConfig(self.spline_control_points))
        if self.waypoints is not None:
            components.append(WaypointConfig(self.waypoints, n_executed))
        components += [create_component("transform", specifier) for specifier in self.transforms]
        for component in components:
            if isinstance(component, SplineConfig):
                require_range("spline_control_points", component.control_points, 4, horizon)
        return tuple(map(format_component, components))
