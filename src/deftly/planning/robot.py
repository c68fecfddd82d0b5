"""A serial arm: its joints, its kinematics, and the spheres that approximate its links."""

import copy
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from deftly.errors import InputError, require, require_choice, require_range
from deftly.planning import kernels
from deftly.planning.joints import Joint, find_chain
from deftly.planning.limits import Scaling
from deftly.planning.scenes import JointValues, Problem, Shape, parse_numbers, transform_points
from deftly.planning.srdf import Srdf
from deftly.specs import Array

DEFAULT_MAX_ACCELERATION = 2.0
"""In radians or meters per second squared, where no file gives a limit."""
DEFAULT_SPEED = 0.25
"""The default fraction of the velocity and acceleration limits."""
CACHE_SIZE = 16
MAX_OVERLAP_FRACTION = 0.95
"""Links whose spheres overlap in at least this fraction of random configurations are not checked against each other."""


class CollisionGeometry(NamedTuple):
    """The robot with its locked joints applied and its held shapes attached."""

    arm: kernels.Arm
    link_names: list[str]
    """One per row of `arm.links`. A held shape counts as a link."""
    mounts: dict[str, tuple[int, Array]]
    """For each link: its body index, and its ``(4, 4)`` pose in that body."""


CollisionOverrides = frozenset[tuple[frozenset[str], bool]]
"""Pairs of links or held shapes, each with whether it may collide, where a scene differs from the SRDF."""


class Robot:
    """Create one with `load_robot`. `joints` lists parents first, and `active_joints` is the planning group."""

    def __init__(
        self,
        name: str | None,
        joints: list[Joint],
        spheres: dict[str, Array],
        srdf: Srdf,
        group: str | None,
        default_scaling: Scaling,
    ) -> None:
        self.name = name
        self.base = srdf.base
        self.joints = joints
        self.spheres = spheres
        self.srdf = srdf
        self.default_scaling = default_scaling
        self.tip, self.active_joints = srdf.resolve_arm(group)
        self.names = [joint.name for joint in self.active_joints]
        for joint in joints:
            leader = joint.mimic[0] if joint.mimic and joint.kind != "fixed" else None
            require(
                not leader or not {joint.name, leader} & set(self.names),
                f"{joint.name} mimics {leader}. Coupled joints in the arm are not supported.",
            )
        for joint in self.active_joints:
            require(joint.max_velocity > 0, f"{joint.name} has no velocity limit. Set one with --limits.")
        self.lower, self.upper = np.array([joint.planning_limits for joint in self.active_joints]).T.copy()
        self.max_velocity = np.array([joint.max_velocity for joint in self.active_joints])
        self.max_acceleration = np.array(
            [joint.max_acceleration or DEFAULT_MAX_ACCELERATION for joint in self.active_joints]
        )
        self.locked_values: dict[str, float] = {}
        """Positions of joints outside the group."""
        self._geometry_cache: dict[Hashable, CollisionGeometry] = {}

    def select_group(self, group: str) -> "Robot":
        """Return the same robot with the SRDF's `group` as its arm."""
        return Robot(self.name, self.joints, self.spheres, self.srdf, group, self.default_scaling)

    def lock_joints(self, values: Mapping[str, float]) -> Self:
        """Return a copy whose kinematics have joints outside the group at `values`, in radians or meters."""
        robot = copy.copy(self)
        robot.locked_values = self.locked_values | dict(values)
        return robot

    def find_unset_joints(self) -> list[str]:
        """Return the joints outside the group that have no locked value and no safe default.

        Those are the joints that carry the arm, and those of other limbs. The arm's fingers and wheels have defaults.
        """
        tip_chain = find_chain(self.joints, self.tip)
        parents = {joint.parent for joint in self.joints}
        return [
            joint.name
            for joint in self._find_independent_joints()
            if joint.name not in self.locked_values
            and joint not in self.active_joints
            and (joint in tip_chain or self.active_joints[0] not in find_chain(self.joints, joint.child))
            and (joint.kind != "continuous" or joint.child in parents)
        ]

    def _find_independent_joints(self) -> list[Joint]:
        return [joint for joint in self.joints if joint.kind != "fixed" and not joint.mimic]

    def resolve_scaling(self, speed: float | None, problem: Problem) -> Scaling:
        """Return the fractions of the velocity and acceleration limits to use.

        `speed` takes precedence over `problem`. The limits file's defaults can lower `DEFAULT_SPEED`, but not raise it.
        """
        velocity, acceleration = (min(factor, DEFAULT_SPEED) for factor in self.default_scaling)
        if problem.speed is not None:
            velocity = problem.speed
            acceleration = min(problem.speed, self.default_scaling.acceleration)
        if problem.acceleration_scale is not None:
            acceleration = problem.acceleration_scale
        scaling = Scaling(velocity, acceleration) if speed is None else Scaling(speed, speed)
        require_range("speed", scaling.velocity, 0.001, 1)
        require_range("acceleration_scale", scaling.acceleration, 0.001, 1)
        return scaling

    def build(
        self, held: Sequence[tuple[str, Shape]] = (), overrides: CollisionOverrides = frozenset()
    ) -> CollisionGeometry:
        """Return the collision geometry with the `held` shapes. Copies from `lock_joints` share the cache."""
        key = frozenset(self.locked_values.items()), tuple(held), overrides
        geometry = self._geometry_cache.pop(key, None) or self._build_geometry(held, dict(overrides))
        self._geometry_cache[key] = geometry
        if len(self._geometry_cache) > CACHE_SIZE:
            del self._geometry_cache[next(iter(self._geometry_cache))]
        return geometry

    @property
    def reach(self) -> float:
        """The approximate reach of the arm in meters, independent of its tool. It is the scale for other lengths."""
        arm = self.build().arm
        travel = (self.upper - self.lower)[arm.is_prismatic].sum()
        return max(1.2 * float(np.linalg.norm(arm.origins[1:, :, 3], axis=1).sum() + travel), 0.1)

    def resolve_joint_values(self, values: JointValues, label: str) -> tuple[Array, dict[str, float]]:
        """Split `values` into the arm's configuration ``(n,)`` and the positions of other movable joints, by name.

        Raises:
            InputError: A joint is unknown, missing or outside its limits. The message starts with `label`.
        """
        other_values = {}
        if isinstance(values, Mapping):
            joints_by_name = {joint.name: joint for joint in self.joints}
            # An unknown name can only be a misspelling while a joint lacks a value. Otherwise the URDF omits that part.
            unset = [joint.name for joint in self._find_independent_joints() if joint.name not in values]
            for name in values:
                if name not in joints_by_name:
                    require(
                        not unset, f"{label} names the unknown joint {name!r}, and has no value for {', '.join(unset)}."
                    )
                elif name not in self.names and (joint := joints_by_name[name]).kind != "fixed":
                    leader = joint.mimic[0] if joint.mimic else name
                    require(leader in values, f"{label} sets {name}, which mimics {leader}. Set {leader} instead.")
                    other_values[name] = float(parse_numbers(values[name], 1, f"{label}'s {name}")[0])
            missing = [name for name in self.names if name not in values]
            require(not missing, f"{label} has no value for {', '.join(missing)}.")
            values = [values[name] for name in self.names]
        q = parse_numbers(values, len(self.names), label)
        for joint, value in zip(self.active_joints, q, strict=True):
            lower, upper = joint.hard_limits
            if not max(lower, -1000) - 1e-6 <= value <= min(upper, 1000) + 1e-6:
                raise InputError(f"{label} has {joint.name} at {value:.4g}, outside {lower:g} to {upper:g}.")
        return q, other_values

    def mount(self, link: str | None = None) -> tuple[int, Array]:
        """Return the body index of `link`, by default the tip, and the link's ``(4, 4)`` pose in that body."""
        require_choice("link", link or self.tip, self.spheres)
        return self.build().mounts[link or self.tip]

    def compute_body_poses(self, joints: ArrayLike) -> Array:
        """Return the body poses ``(N, n + 1, 4, 4)`` for the joint values ``(N, n)`` or ``(n,)``."""
        arm = self.build().arm
        return kernels.compute_body_poses(
            arm.origins, arm.is_prismatic, np.array(joints, np.float64, order="C").reshape(-1, len(self.names))
        )

    def compute_link_poses(self, joints: ArrayLike, link: str | None = None) -> Array:
        """Return the poses ``(..., 4, 4)`` of `link`, by default the tip, for the joint values ``(..., n)``."""
        body, offset = self.mount(link)
        return (self.compute_body_poses(joints)[:, body] @ offset).reshape(*np.shape(joints)[:-1], 4, 4)

    def solve_ik(self, target: Array, seeds: Array, link: str | None = None) -> Array:
        """Return ``(K, n)`` solutions for `link` at `target` ``(4, 4)``: one per seed ``(N, n)`` that converges."""
        body, offset = self.mount(link)
        joints, errors = kernels.solve_ik(
            self.build().arm, body, target @ np.linalg.inv(offset), seeds, self.lower, self.upper
        )
        return joints[errors < 1e-4]

    def sample_configurations(self, rng: np.random.Generator, count: int) -> Array:
        """Return ``(count, n)`` joint values, uniformly distributed within the planning limits."""
        return rng.uniform(self.lower, self.upper, (count, len(self.names)))

    def _build_geometry(
        self, held: Sequence[tuple[str, Shape]], overrides: dict[frozenset[str], bool]
    ) -> CollisionGeometry:
        mounts, origins = self._compute_mounts()
        parts = [(name, name, spheres) for name, spheres in self.spheres.items() if len(spheres)]
        for link, shape in held:
            require_choice(f"link that holds {shape.name!r}", link, self.spheres)
            parts.append((shape.name, link, shape.spheres))
        names = [name for name, _, _ in parts]
        bodies = [mounts[link][0] for _, link, _ in parts]
        link_spheres = [
            np.c_[transform_points(mounts[link][1], spheres[:, :3]), spheres[:, 3]] for _, link, spheres in parts
        ]
        is_prismatic = np.array([joint.kind == "prismatic" for joint in self.active_joints])
        travel = is_prismatic * np.array(
            [np.abs(joint.hard_limits.clip(-100, 100)).max() for joint in self.active_joints]
        )
        body_lengths = np.linalg.norm(origins[:, :3, 3], axis=1) + travel
        bounding_spheres = []
        lever_arms = np.zeros((len(parts), len(is_prismatic)))
        for row, (body, spheres) in enumerate(zip(bodies, link_spheres, strict=True)):
            center = ((spheres[:, :3] - spheres[:, 3:]).min(0) + (spheres[:, :3] + spheres[:, 3:]).max(0)) / 2
            bounding_spheres.append([*center, (np.linalg.norm(spheres[:, :3] - center, axis=1) + spheres[:, 3]).max()])
            for j in range(body):
                max_offset = np.linalg.norm(spheres[:, : 2 if j == body - 1 else 3], axis=1).max()
                lever_arms[row, j] = 1 if is_prismatic[j] else body_lengths[j + 1 : body].sum() + max_offset
        poses = kernels.compute_body_poses(
            origins, is_prismatic, self.sample_configurations(np.random.default_rng(0), 60)
        )
        pairs = []
        for proximal, distal in itertools.permutations(range(len(parts)), 2):
            pair = frozenset((names[proximal], names[distal]))
            is_allowed = overrides.get(pair, pair in self.srdf.disabled_pairs)
            is_link = names[proximal] in self.spheres and names[distal] in self.spheres
            skips_adjacent = self.srdf.path is None and is_link and pair not in overrides
            if bodies[distal] - bodies[proximal] > skips_adjacent and not is_allowed:
                centers = [
                    [transform_points(pose, link_spheres[index][:, :3]) for pose in poses[:, bodies[index]]]
                    for index in (proximal, distal)
                ]
                radius_sums = link_spheres[proximal][:, 3:] + link_spheres[distal][:, 3]
                overlaps = [(cdist(first, second) < radius_sums).any() for first, second in zip(*centers, strict=True)]
                if np.mean(overlaps) < MAX_OVERLAP_FRACTION:
                    pairs.append((proximal, distal))
        sphere_offsets = np.cumsum([0, *map(len, link_spheres)])
        arrays = (
            origins,
            is_prismatic,
            np.concatenate(link_spheres),
            np.c_[bodies, sphere_offsets[:-1], sphere_offsets[1:]],
            np.array(bounding_spheres),
            np.array(pairs, int).reshape(-1, 2),
            lever_arms,
        )
        return CollisionGeometry(kernels.Arm(*map(np.ascontiguousarray, arrays)), names, mounts)

    def _compute_mounts(self) -> tuple[dict[str, tuple[int, Array]], Array]:
        """Return `CollisionGeometry.mounts` and `kernels.Arm.origins`.

        Unless they are locked, prismatic fingers are fully open, and other joints outside the arm are at 0.
        """
        tip_chain = find_chain(self.joints, self.tip)
        values = {
            joint.name: joint.hard_limits[1]
            if joint.kind == "prismatic" and joint not in tip_chain
            else np.clip(0, *joint.hard_limits)
            for joint in self.joints
        } | self.locked_values
        mounts = {self.base: (0, np.eye(4))}
        origins = []
        for joint in self.joints:
            body, offset = mounts[joint.parent]
            if joint in self.active_joints:
                axis_alignment = np.eye(4)
                axis_alignment[:3, :3] = Rotation.align_vectors(joint.axis, [0, 0, 1])[0].as_matrix()
                origins.append((offset @ joint.origin @ axis_alignment)[:3])
                mounts[joint.child] = body + 1, axis_alignment.T
            else:
                leader, multiplier, mimic_offset = joint.mimic or (joint.name, 1, 0)
                transform = joint.compute_transform(multiplier * values.get(leader, 0) + mimic_offset)
                mounts[joint.child] = body, offset @ joint.origin @ transform
        return mounts, np.array(origins)
