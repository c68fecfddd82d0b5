"""Projects actions onto constraints on a position, under a linear model of how the position responds to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from deftly.errors import InputError, require
from deftly.specs import Array

SOLVER_TOLERANCE = 1e-4
"""As a fraction of the position's standard deviation. Constraints are also tightened by it."""
LinearConstraint = tuple[Array, Array, Array]
"""A matrix and its bounds: ``lower <= matrix @ actions <= upper``, for the flattened actions ``(horizon * A,)``."""


def build_guard_constraints(bounds: Array, previous_action: Array, max_steps: Array) -> list[LinearConstraint]:
    """Express a guard's limits as linear constraints on a chunk.

    Args:
        bounds: The lowest and highest action, ``(2, A)``. If `previous_action` is outside them, they are relaxed to
            what `max_steps` can reach by each step.
        previous_action: ``(A,)``, with NaN where it is unknown.
        max_steps: The largest change of the action at each step, ``(horizon, A)``.

    Returns:
        The constraint on the actions, and the one on their differences.
    """
    variable_count = max_steps.size
    max_travel = max_steps.cumsum(0)
    lower = np.fmin(bounds[0], previous_action + max_travel)
    upper = np.fmax(bounds[1], previous_action - max_travel)
    offsets = np.zeros(max_steps.shape)
    offsets[0] = np.nan_to_num(previous_action)
    max_steps = max_steps.copy()
    max_steps[0] = np.where(np.isnan(previous_action), np.inf, max_steps[0])
    differences = np.eye(variable_count) - np.eye(variable_count, k=-len(previous_action))
    return [(np.eye(variable_count), lower, upper), (differences, offsets - max_steps, offsets + max_steps)]


@dataclass(frozen=True)
class LinearDynamics:
    """Positions ``(horizon, D)`` after each action, as an affine function of the history and the actions up to it."""

    history_weights: Array
    """``(horizon, D, 1 + n_obs * D)``. The first column is the bias."""
    action_weights: Array
    """``(horizon, D, horizon * A)``."""
    max_errors: Array
    """``(2, horizon, D)``: the largest residual in the demonstrations, of a position and of its change per step."""
    position_std: float
    """The largest standard deviation of any coordinate."""

    @classmethod
    def fit_windows(cls, histories: Array, actions: Array, next_positions: Array) -> Self:
        """Fit by least squares to windows ``(N, n_obs, D)``, ``(N, horizon, A)`` and ``(N, horizon, D)``."""
        window_count, horizon, action_dim = actions.shape
        position_dim = next_positions.shape[2]
        inputs = np.c_[np.ones(window_count), histories.reshape(window_count, -1), actions.reshape(window_count, -1)]
        require(
            window_count > 3 * inputs.shape[1],
            f"Fitting the position's dynamics needs over {3 * inputs.shape[1]} windows of {horizon + 1} steps, "
            f"and the demonstrations have {window_count}.",
        )
        history_dim = 1 + histories[0].size
        weights = np.zeros((horizon, position_dim, inputs.shape[1]))
        gram = inputs.T @ inputs
        for step in range(horizon):
            causal = slice(history_dim + (step + 1) * action_dim)
            covariance = inputs[:, causal].T @ next_positions[:, step]
            weights[step, :, causal] = np.linalg.lstsq(gram[causal, causal], covariance, 1e-13)[0].T
        predictions = (inputs @ weights.reshape(horizon * position_dim, -1).T).reshape(next_positions.shape)
        residuals = predictions - next_positions
        max_errors = np.abs([residuals, np.diff(residuals, axis=1, prepend=0)]).max(1)
        position_std = float(next_positions.std((0, 1)).max())
        return cls(weights[..., :history_dim], weights[..., history_dim:], max_errors, position_std)


@dataclass(frozen=True)
class Projector:
    """Solves a quadratic program. Each keep-out sphere is linearized around a collision-free reference path."""

    dynamics: LinearDynamics
    margins: Array
    """By how much each constraint is tightened. Shaped like `LinearDynamics.max_errors`."""
    action_low: Array
    action_high: Array
    """The demonstrated range of the actions."""
    spheres: Array
    """``(K, D + 1)``: centers and radii."""
    position_bounds: Array
    """``(2, D)``: the lowest and highest position."""
    max_step: Array

    def project_actions(
        self, history: Array, actions: Array, action_constraints: Sequence[LinearConstraint] = ()
    ) -> Array:
        """Find the nearest actions that satisfy every constraint.

        Args:
            history: The observed positions, ``(n_obs, D)``.
            actions: ``(horizon, A)``.
            action_constraints: They replace the demonstrated range.

        Returns:
            ``(horizon, A)``.

        Raises:
            InputError: If the constraints are infeasible from the latest position.
        """
        position = history[-1]
        free_response = self.dynamics.history_weights @ np.r_[1, history.ravel()]
        predicted_path = free_response + self.dynamics.action_weights @ actions.ravel()
        stationary_path = np.tile(position, (len(predicted_path), 1))
        for path in (self._compute_reference_path(position, predicted_path), stationary_path):
            constraint = self._build_constraint(free_response, position, path, action_constraints)
            if (solution := self._solve_program(actions.ravel(), *constraint)) is not None:
                return solution.reshape(actions.shape)
        violations = [
            f", inside the keep-out region at {sphere[:-1].tolist()}"
            for sphere in self.spheres
            if np.linalg.norm(position - sphere[:-1]) < sphere[-1]
        ]
        if (position.clip(*self.position_bounds) != position).any():
            violations.append(", outside keep_in")
        raise InputError(
            f"The constraints are infeasible from the position {position.round(4).tolist()}{''.join(violations[:1])}. "
            "No action is returned."
        )

    def _compute_reference_path(self, position: Array, target_path: Array) -> Array:
        """Track `target_path` within `max_step`, and project each point out of the spheres."""
        path = np.empty_like(target_path)
        for step in range(len(target_path) if len(self.spheres) else 0):
            max_step = np.minimum(0.7 * self.max_step, self.spheres[:, -1].min())
            position = position + (target_path[step] - position).clip(-max_step, max_step)
            for sphere in self.spheres:
                offset = position - sphere[:-1]
                min_distance = sphere[-1] + np.linalg.norm(self.margins[0, step])
                position = sphere[:-1] + offset * max(1, min_distance / (np.linalg.norm(offset) + 1e-12))
            path[step] = position
        return path

    def _build_constraint(
        self, free_response: Array, position: Array, path: Array, action_constraints: Sequence[LinearConstraint]
    ) -> LinearConstraint:
        """Stack all constraints. `free_response` is the path under zero actions, and `path` the reference path."""
        gain = self.dynamics.action_weights
        horizon, _, variable_count = gain.shape
        position_margin, step_margin = self.margins
        low, high = self.position_bounds
        drift = np.diff(free_response, axis=0, prepend=position[None])
        action_range = (np.eye(variable_count), np.tile(self.action_low, horizon), np.tile(self.action_high, horizon))
        max_step = self.max_step - step_margin
        constraints = [
            *(action_constraints or [action_range]),
            (gain, low + position_margin - free_response, high - position_margin - free_response),
            (np.diff(gain, axis=0, prepend=0), -max_step - drift, max_step - drift),
        ]
        for sphere in self.spheres:
            center = sphere[:-1]
            normals = (path - center) / (np.linalg.norm(path - center, axis=1, keepdims=True) + 1e-12)
            lower = sphere[-1] + (np.abs(normals) * position_margin + normals * (center - free_response)).sum(1)
            constraints.append(((normals[..., None] * gain).sum(1), lower, np.full(horizon, np.inf)))
        matrices, lower_bounds, upper_bounds = zip(*constraints, strict=True)
        return (
            np.concatenate([matrix.reshape(-1, variable_count) for matrix in matrices]),
            np.concatenate(lower_bounds, None),
            np.concatenate(upper_bounds, None),
        )

    def _solve_program(self, actions: Array, matrix: Array, lower: Array, upper: Array) -> Array | None:
        """Return the flattened actions nearest to `actions` that satisfy the constraint, or None if none is found."""
        import osqp
        from scipy import sparse

        tolerance = SOLVER_TOLERANCE * self.dynamics.position_std

        def is_feasible(values: Array) -> bool:
            return bool(((lower - tolerance <= values) & (values <= upper + tolerance)).all())

        values = matrix @ actions
        if is_feasible(values):
            return actions
        is_bounded = np.isfinite(lower) | np.isfinite(upper)
        scale = np.tile(self.action_high - self.action_low + 1e-9, len(self.margins[0])) / self.dynamics.position_std
        solver = osqp.OSQP(algebra="builtin")
        solver.setup(
            sparse.csc_matrix(np.eye(len(actions))),
            0 * actions,
            sparse.csc_matrix(matrix[is_bounded] * scale),
            (lower - values)[is_bounded],
            (upper - values)[is_bounded],
            verbose=False,
            eps_abs=tolerance / 2,
            eps_rel=0,
        )
        result = solver.solve(raise_error=False)
        if result.info.status != "solved":
            return None
        solution = actions + scale * result.x
        return solution if is_feasible(matrix @ solution) else None
