"""Obstacles and problems. Lengths are in meters, in the frame of the robot's root link; quaternions are xyzw."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from deftly.errors import InputError, require
from deftly.grasping.clouds import compute_voxels
from deftly.grasping.grasper import validate_points
from deftly.planning.kernels import BOX, CYLINDER, POINTS
from deftly.planning.spheres import fit_spheres
from deftly.specs import Array

ORIGIN = (0.0, 0.0, 0.0)
IDENTITY_QUATERNION = (0.0, 0.0, 0.0, 1.0)
VOXEL_SIZE = 0.004
"""A point cloud is downsampled to this resolution, and its points are inflated by the resulting error."""
BUCKET_SIZE = 0.06
"""The cell size of the grid that divides a point cloud into bounding boxes."""
MAX_SIZE = 100.0
MAX_OBSTACLES = 10_000


def parse_numbers(values: ArrayLike, count: int, label: str) -> Array:
    """Return `values` as ``(count,)`` finite floats, or raise an `InputError` that starts with `label`."""
    try:
        numbers = np.asarray(values, np.float64).reshape(count)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{label} must be {count} numbers, not {str(values)[:80]}.") from None
    require(np.isfinite(numbers).all(), f"{label} must be finite, not {numbers.tolist()}.")
    return numbers


def build_pose(
    position: ArrayLike = ORIGIN, orientation: ArrayLike = IDENTITY_QUATERNION, label: str = "a pose"
) -> Array:
    """Return the ``(4, 4)`` matrix of a position and a quaternion. Error messages name `label`."""
    quaternion = parse_numbers(orientation, 4, f"The orientation of {label}")
    require(
        abs(np.linalg.norm(quaternion) - 1) < 0.02,
        f"The orientation of {label}, {quaternion.tolist()}, is not a unit quaternion (xyzw).",
    )
    pose = np.eye(4)
    pose[:3] = np.c_[Rotation.from_quat(quaternion).as_matrix(), parse_numbers(position, 3, f"The position of {label}")]
    return pose


def compute_quaternion(pose: Array) -> Array:
    return Rotation.from_matrix(pose[:3, :3]).as_quat()


def transform_points(transform: Array, points: Array) -> Array:
    return points @ transform[:3, :3].T + transform[:3, 3]


@dataclass(frozen=True, eq=False)
class Shape:
    """An obstacle or a held object. Create one with `box`, `cylinder`, `sphere` or `cloud`."""

    name: str
    kind: int
    frame: Array
    """``(4, 4)``: the pose."""
    half: Array
    """``(3,)``: the half extents."""
    radius: float = 0.0
    """The inflation radius. A sphere is an inflated box of size 0."""
    points: Array = field(default_factory=lambda: np.zeros((0, 3)))

    def apply_transform(self, transform: Array) -> Self:
        """Return a copy whose pose is premultiplied by `transform` ``(4, 4)``."""
        return replace(self, frame=transform @ self.frame)

    def compute_hull_points(self) -> Array:
        """Return ``(N, 3)`` points whose convex hull contains the shape before its inflation by `radius`."""
        if self.kind == CYLINDER:
            angles = np.arange(32) // 2 * np.pi / 8
            apothem = np.cos(np.pi / 16)
            vertices = np.c_[np.cos(angles) / apothem, np.sin(angles) / apothem, np.tile([-1, 1], 16)]
        else:
            vertices = np.array(list(itertools.product((-1, 1), repeat=3)))
        return transform_points(self.frame, self.points if self.kind == POINTS else vertices * self.half)

    @cached_property
    def spheres(self) -> Array:
        """``(S, 4)``: centers and radii of spheres that contain the shape's surface."""
        is_sphere = self.kind == BOX and not self.half.any()
        spheres = np.r_[self.frame[:3, 3], 0][None] if is_sphere else fit_spheres(self.compute_hull_points())
        return spheres + np.r_[ORIGIN, self.radius]

    @cached_property
    def kernel_arrays(self) -> tuple[Array, Array, Array]:
        """For `kernels.Obstacles`: the rows of `shapes`, the number of points in each row, and those points."""
        if self.kind != POINTS:
            row = np.concatenate([self.frame[:3].ravel(), self.half, [self.radius]])
            return row[None], np.zeros(1, int), self.points
        dense_points = self.compute_hull_points()
        points, voxel_indices = compute_voxels(dense_points, VOXEL_SIZE)
        bucket_indices = compute_voxels(points, BUCKET_SIZE)[1]
        counts = np.bincount(bucket_indices)
        radii = np.zeros(bucket_indices.max() + 1)
        errors = np.linalg.norm(dense_points - points[voxel_indices], axis=1)
        np.maximum.at(radii, bucket_indices[voxel_indices], errors)
        points = points[bucket_indices.argsort()]
        lower, upper = (ufunc.reduceat(points, counts.cumsum() - counts) for ufunc in (np.minimum, np.maximum))
        frames = np.tile(np.eye(4)[:3].ravel(), (len(counts), 1))
        frames[:, 3::4] = (lower + upper) / 2
        return np.c_[frames, (upper - lower) / 2, radii + self.radius], counts, points


def _parse_sizes(values: ArrayLike, count: int, name: str) -> Array:
    sizes = parse_numbers(values, count, f"The size of {name!r}")
    require(
        ((sizes > 0) & (sizes <= MAX_SIZE)).all(),
        f"The size of {name!r} must be in meters, above 0 and at most {MAX_SIZE:g}, not {sizes.tolist()}.",
    )
    return sizes


def box(
    name: str, size: ArrayLike, position: ArrayLike = ORIGIN, orientation: ArrayLike = IDENTITY_QUATERNION
) -> Shape:
    """Create a box.

    Args:
        name: Identifies the shape in `Problem.allowed` and in error messages.
        size: ``(3,)`` edge lengths, in meters.
        position: ``(3,)`` center, in meters in the frame of the root link, or of the link that holds the shape.
        orientation: ``(4,)`` unit quaternion, xyzw.

    Returns:
        A shape for `Problem.obstacles` or `Problem.held`.

    Raises:
        InputError: The pose is invalid, or a size is not in (0, 100] m.
    """
    return Shape(name, BOX, build_pose(position, orientation, repr(name)), _parse_sizes(size, 3, name) / 2)


def cylinder(
    name: str, height: float, radius: float, position: ArrayLike = ORIGIN, orientation: ArrayLike = IDENTITY_QUATERNION
) -> Shape:
    """Create a cylinder about its own z axis.

    Args:
        name: Identifies the shape in `Problem.allowed` and in error messages.
        height: The length along the axis, in meters.
        radius: In meters.
        position: ``(3,)`` center, in meters in the frame of the root link, or of the link that holds the shape.
        orientation: ``(4,)`` unit quaternion, xyzw.

    Returns:
        A shape for `Problem.obstacles` or `Problem.held`.

    Raises:
        InputError: The pose is invalid, or a size is not in (0, 100] m.
    """
    pose = build_pose(position, orientation, repr(name))
    return Shape(name, CYLINDER, pose, _parse_sizes([radius, radius, height], 3, name) * [1, 1, 0.5])


def sphere(name: str, radius: float, position: ArrayLike = ORIGIN) -> Shape:
    """Create a sphere.

    Args:
        name: Identifies the shape in `Problem.allowed` and in error messages.
        radius: In meters.
        position: ``(3,)`` center, in meters in the frame of the root link, or of the link that holds the shape.

    Returns:
        A shape for `Problem.obstacles` or `Problem.held`.

    Raises:
        InputError: `position` is invalid, or `radius` is not in (0, 100] m.
    """
    pose = build_pose(position, label=repr(name))
    return Shape(name, BOX, pose, np.zeros(3), float(_parse_sizes(radius, 1, name)[0]))


def cloud(name: str, points: ArrayLike, radius: float = 0.0) -> Shape:
    """Create a point cloud. Unobserved space counts as free.

    Args:
        name: Identifies the shape in `Problem.allowed` and in error messages.
        points: ``(N, 3)``, in meters in the frame of the root link, or of the link that holds the shape.
            NaN and zero rows are missing measurements, and are dropped.
        radius: The radius of the sphere around each point, in meters.

    Returns:
        A shape for `Problem.obstacles` or `Problem.held`.

    Raises:
        InputError: No point is valid, the median distance from the origin is 20 m or more, or `radius` is not in
            [0, 1] m.
    """
    valid_points = validate_points(points, f"The points of {name!r}")
    require(len(valid_points), f"The cloud {name!r} has no valid point.")
    require(
        np.median(np.linalg.norm(valid_points, axis=1)) < 20,
        f"The cloud {name!r} is 20 m or more from the origin. If it is in millimeters, divide it by 1000.",
    )
    require(0 <= radius <= 1, f"The radius of {name!r} must be between 0 and 1 m, not {radius}.")
    return Shape(name, POINTS, np.eye(4), np.zeros(3), radius, valid_points)


@dataclass(frozen=True, eq=False)
class Pose:
    """A goal pose for a link, in the frame of the robot's root link."""

    position: ArrayLike
    """``(3,)``, in meters."""
    orientation: ArrayLike
    """``(4,)`` unit quaternion, xyzw."""
    link: str | None = None
    """Default: the arm's tip."""


JointValues = Mapping[str, float] | Sequence[float] | Array
"""By joint name, or in the order of the arm's joints. In radians, or meters for a prismatic joint."""


@dataclass(frozen=True)
class CollisionMatrix:
    """Whether pairs of links, held shapes and obstacles may collide, as in MoveIt's AllowedCollisionMatrix."""

    entries: Mapping[frozenset[str], bool] = field(default_factory=dict)
    defaults: Mapping[str, bool] = field(default_factory=dict)
    """By name, for pairs without an entry. Where both names have a default, both must allow the collision."""

    def get_entry(self, first: str, second: str) -> bool | None:
        """Return whether the pair may collide, or None if the matrix does not specify it."""
        defaults = [self.defaults[name] for name in (first, second) if name in self.defaults]
        return self.entries.get(frozenset((first, second)), all(defaults) if defaults else None)


@dataclass(frozen=True, eq=False)
class Problem:
    """A motion planning query: a start, a goal and a scene."""

    start: JointValues
    """A mapping may also set joints outside the arm, such as fingers."""
    goal: JointValues | Pose
    obstacles: Sequence[Shape] = ()
    held: Sequence[tuple[str, Shape]] = ()
    """Pairs of a link and an attached shape, which is in the frame of that link."""
    allowed: Sequence[tuple[str, str]] = ()
    """Pairs of a link or a held shape, and an obstacle that it may collide with."""
    speed: float | None = None
    """The fraction of the velocity and acceleration limits to use. Default: 0.25."""
    acceleration_scale: float | None = None
    """The fraction of the acceleration limits to use, if it differs from `speed`."""
    timeout: float | None = None
    """The time limit of RRT-Connect, in seconds. Default: 10."""
    group: str | None = None
    """The SRDF group to plan for. A robot whose arm has other joints is refused."""
    robot_name: str | None = None
    """The URDF's robot name. A robot with another name is refused."""
    planning_frame: str | None = None
    """The frame of a MoveIt scene. A robot in which it names a link that is displaced from the root is refused."""
    collision_matrix: CollisionMatrix = field(default_factory=CollisionMatrix)
    """A MoveIt scene's allowed collisions, which take precedence over the SRDF's."""

    def __post_init__(self) -> None:
        require(
            len(self.obstacles) <= MAX_OBSTACLES, f"There are more than {MAX_OBSTACLES:,} obstacles. Use a point cloud."
        )
        for shape in (*self.obstacles, *(held_shape for _, held_shape in self.held)):
            require(
                isinstance(shape, Shape), f"Expected a box, cylinder, sphere or cloud, not a {type(shape).__name__}."
            )

    def replace_start(self, joint_names: Sequence[str], values: Array) -> Self:
        """Return a copy whose arm starts at `values` ``(n,)``. JointValues outside the arm keep their positions."""
        if isinstance(self.start, Mapping):
            return replace(self, start={**self.start, **dict(zip(joint_names, values.tolist(), strict=True))})
        return replace(self, start=values)
