"""Damped Gauss-Newton steps on batches of splines ``(S, C, n)``, with fixed first and last control points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solveh_banded

from deftly.errors import require
from deftly.geometry.splines import compute_basis
from deftly.planning import kernels
from deftly.planning.robot import Robot
from deftly.planning.world import World
from deftly.specs import Array

PENETRATION_WEIGHT = 4e4
"""Relative to the squared speed along the spline."""
ACCELERATION_WEIGHT = 2e-4
"""Of the squared acceleration, relative to the squared speed."""
SELF_COLLISION_MARGIN = 0.008
JOINT_LIMIT_MARGIN = 0.01
MAX_STEP = 0.5


@dataclass(frozen=True)
class Cost:
    """A user-defined cost: the squared norm of a residual, averaged along the path."""

    residual: Callable[[Array, Array], Array]
    """Maps joint values ``(N, n)`` and the tip's poses ``(N, 4, 4)`` to ``(N,)`` or ``(N, K)``."""
    weight: float = 100.0
    """Relative to the squared length of the path, in radians."""
    limit: float | None = None
    """If set, no plan is returned with a waypoint at which the residual's norm exceeds it."""
    name: str = "the cost"
    """Identifies the cost in error messages."""

    def values(self, robot: Robot, joints: Array) -> Array:
        """Evaluate the residual.

        Args:
            robot: Supplies the tip's poses.
            joints: ``(N, n)`` joint values, in radians or meters.

        Returns:
            ``(N, K)`` unweighted residuals.

        Raises:
            InputError: `residual` returned another number of rows, or a non-finite value.
        """
        residuals = np.asarray(self.residual(joints, robot.compute_link_poses(joints)), np.float64)
        require(
            residuals.shape[:1] == joints.shape[:1] and np.isfinite(residuals).all(),
            f"{self.name} must return one finite row per configuration.",
        )
        return residuals.reshape(len(joints), -1)

    def is_satisfied(self, robot: Robot, joints: Array) -> bool:
        """Return whether the residual's norm is within `limit`, if there is one, at all of `joints` ``(N, n)``."""
        return self.limit is None or bool(np.linalg.norm(self.values(robot, joints), axis=1).max() <= self.limit)


def upright(axis: ArrayLike, degrees: float = 10.0, up: ArrayLike = (0, 0, 1)) -> Cost:
    """Create a cost that limits the tilt of the tip.

    Args:
        axis: ``(3,)`` direction in the tip's frame.
        degrees: The maximum angle between `axis` and `up`.
        up: ``(3,)`` direction in the frame of the robot's root link.

    Returns:
        A cost with a `limit`, for `Planner.plan`.
    """
    unit_axis, unit_up = (np.divide(vector, np.linalg.norm(np.asarray(vector))) for vector in (axis, up))
    limit = 2 * np.sin(np.radians(degrees) / 2)
    return Cost(lambda _, poses: poses[:, :3, :3] @ unit_axis - unit_up, 100 / limit**2, limit, "upright")


@cache
def _compute_stiffness(control_point_count: int) -> Array:
    """Return the ``(C, C)`` matrix of the quadratic form in `Refiner.compute_energy`."""
    velocity, acceleration = (compute_basis(control_point_count, 8 * control_point_count, order) for order in (1, 2))
    return (velocity.T @ velocity + ACCELERATION_WEIGHT * acceleration.T @ acceleration) / len(velocity)


@kernels.compile_kernel
def _build_normal_equations(
    control_points: Array,
    basis: Array,
    stiffness: Array,
    derivatives: tuple[Array, ...],
    energy_weight: float,
    damping: Array,
    limits: Array,
) -> tuple[Array, Array]:
    """Return one system for all splines: the matrix in LAPACK's lower band form, transposed; the right-hand side."""
    batch_size, count, joint_count = control_points.shape
    gradients, hessians = derivatives
    band = np.zeros((batch_size, count, joint_count, 4 * joint_count))
    rhs = np.zeros((batch_size, count, joint_count))
    for s in range(batch_size):
        for a in range(1, count - 1):
            for b in range(max(a - 3, 0), min(a + 4, count)):
                for i in range(joint_count):
                    rhs[s, a, i] -= energy_weight * stiffness[a, b] * control_points[s, b, i]
                    if a <= b < count - 1:
                        band[s, a, i, (b - a) * joint_count] = (energy_weight + damping[s]) * stiffness[a, b]
            for p in range(len(basis)):
                row = s * len(basis) + p
                for i in range(joint_count if basis[p, a] else 0):
                    rhs[s, a, i] -= basis[p, a] * gradients[row, i]
                    for b in range(a, min(a + 4, count - 1) if hessians[row, i, i] else a):
                        for k in range(i if a == b else 0, joint_count):
                            band[s, a, i, (b - a) * joint_count + k - i] += (
                                basis[p, a] * basis[p, b] * hessians[row, i, k]
                            )
            for i in range(joint_count):
                if (
                    control_points[s, a, i] >= limits[1, i]
                    if rhs[s, a, i] > 0
                    else control_points[s, a, i] <= limits[0, i]
                ):
                    band[s, a, i, 0] += 1e6
    return band[:, 1:-1].copy().reshape(-1, 4 * joint_count), rhs[:, 1:-1].copy().ravel()


@dataclass(frozen=True)
class Refiner:
    world: World
    margin: float
    """The distance from obstacles below which a sphere is penalized, in meters."""
    sample_count: int
    """The number of points along each spline at which the costs are evaluated."""
    costs: Sequence[Cost] = ()

    def compute_cost_terms(self, control_points: Array) -> tuple[Array, Array, Array]:
        """Return each spline's cost without its energy, ``(S,)``; and the gradient and the Hessian at each sample."""
        world = self.world
        joint_count = control_points.shape[2]
        joints = (compute_basis(control_points.shape[1], self.sample_count) @ control_points).reshape(-1, joint_count)
        terms = kernels.compute_penetration(world.arm, world.obstacles, joints, self.margin, SELF_COLLISION_MARGIN)
        values, gradients, hessians = (PENETRATION_WEIGHT / self.sample_count * term for term in terms)
        for cost in self.costs:  # by forward differences; the last row of each group is unperturbed
            perturbed = (joints[:, None] + 1e-5 * np.eye(joint_count + 1, joint_count)).reshape(-1, joint_count)
            residuals = np.sqrt(cost.weight / self.sample_count) * cost.values(world.robot, perturbed)
            residuals = residuals.reshape(len(joints), joint_count + 1, -1)
            jacobians = (residuals[:, :-1] - residuals[:, -1:]) / 1e-5
            values += np.square(residuals[:, -1]).sum(1) / 2
            gradients += (jacobians * residuals[:, -1:]).sum(2)
            hessians += jacobians @ jacobians.swapaxes(1, 2)
        return values.reshape(len(control_points), -1).sum(1), gradients, hessians

    def clip_to_limits(self, control_points: Array) -> Array:
        """Clip the inner control points to the joint limits, in place. The whole curve is then within them."""
        control_points[:, 1:-1] = control_points[:, 1:-1].clip(*self._compute_limits())
        return control_points

    def _compute_limits(self) -> Array:
        robot = self.world.robot
        margin = np.minimum(JOINT_LIMIT_MARGIN, (robot.upper - robot.lower) / 100)
        return np.array([robot.lower + margin, robot.upper - margin])

    def _apply_step(
        self, control_points: Array, terms: tuple[Array, ...], energy_weight: float, damping: Array
    ) -> Array:
        """Return the splines after one step. With an `energy_weight` of 0, it is a smooth step on the costs alone."""
        count = control_points.shape[1]
        basis = compute_basis(count, self.sample_count)
        band, rhs = _build_normal_equations(
            control_points, basis, _compute_stiffness(count), terms[1:], energy_weight, damping, self._compute_limits()
        )
        step = solveh_banded(band.T, rhs, lower=True, overwrite_ab=True, check_finite=False)
        step = step.reshape(len(control_points), count - 2, -1)
        updated = control_points.copy()
        updated[:, 1:-1] += step * MAX_STEP / np.abs(step).max((1, 2), keepdims=True, initial=MAX_STEP)
        return self.clip_to_limits(updated)

    def apply_guidance(self, control_points: Array, damping: float = 3.0) -> Array:
        """Return the splines after one step that reduces the costs, regardless of the path length."""
        terms = self.compute_cost_terms(control_points)
        return self._apply_step(control_points, terms, 0, np.full(len(control_points), damping))

    def compute_energy(self, control_points: Array) -> Array:
        """Return each spline's smoothness energy ``(S,)``: approximately half its squared length."""
        return (control_points * (_compute_stiffness(control_points.shape[1]) @ control_points)).sum((1, 2)) / 2

    def optimize_splines(
        self, control_points: Array, step_count: int, energy_weight: float = 1.0
    ) -> tuple[Array, Array]:
        """Run Levenberg-Marquardt. Return the splines ``(S, C, n)``, and their costs plus weighted energy ``(S,)``."""
        terms = self.compute_cost_terms(control_points)  # before clipping
        control_points = self.clip_to_limits(control_points.copy())
        damping = np.ones(len(control_points))
        totals = terms[0] + energy_weight * self.compute_energy(control_points)
        for _ in range(step_count):
            trial = self._apply_step(control_points, terms, energy_weight, damping)
            trial_terms = self.compute_cost_terms(trial)
            trial_totals = trial_terms[0] + energy_weight * self.compute_energy(trial)
            is_improved = trial_totals < totals
            control_points[is_improved] = trial[is_improved]
            totals = np.minimum(trial_totals, totals)
            rows = is_improved.repeat(self.sample_count)
            terms[1][rows] = trial_terms[1][rows]
            terms[2][rows] = trial_terms[2][rows]
            damping = np.where(is_improved, damping * 0.7, damping * 4).clip(0.05, 1e4)
        return control_points, totals
