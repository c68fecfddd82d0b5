"""The safety filter between a policy and the motors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deftly_runtime.dataset_statistics import DatasetStatistics
from deftly_runtime.errors import NonFiniteError, require
from deftly_runtime.kinds import apply_kinds
from deftly_runtime.limits import DimensionLimits, broadcast_option, compute_limits, format_limits
from deftly_runtime.observation_range import ObservationRange
from deftly_runtime.policy import Policy
from deftly_runtime.rotations import PERIODS, find_convention_center, normalize_rotations, unwrap_rotations, wrap_angles
from deftly_runtime.specs import Array, PolicySpec

LIMIT_OPTIONS = ("kinds", "low", "high", "max_step", "speed_scale", "rate")
RAMP_STEP_COUNT = 4
"""A position's `max_step` ramps up linearly over this many control steps at the start of an episode."""


class Guard:
    """Rejects out-of-range observations, and clips actions to a range and a maximum change per step. Stateless.

    An omitted option is taken from the policy's own guard, or else from its training data.

    Args:
        policy: The source of the action dimensions and the dataset statistics.
        kinds: position, delta or velocity, for each action dimension or for all.
        low, high, max_step: In the actions' units, for each dimension or for all.
        speed_scale: Above 0 and at most 1. Multiplies every `max_step`, and the range of deltas and velocities.
        rate: The loop's rate in Hz. Above the policy's own, each step gets proportionally less motion.
        require_kinds: False accepts unknown kinds, for a simulator. `hold` then raises.

    Raises:
        InputError: An option is invalid, an action kind is unknown, or the policy has no dataset statistics.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        kinds: str | Sequence[str] | None = None,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        max_step: ArrayLike | None = None,
        speed_scale: float | None = None,
        rate: float | None = None,
        require_kinds: bool = True,
    ) -> None:
        statistics = policy.dataset_statistics()
        require(statistics, "This policy has no dataset statistics, from which the guard derives its limits.")
        assert statistics is not None
        self.dataset_statistics: DatasetStatistics = statistics
        self.projection = policy.projection
        arguments = zip(LIMIT_OPTIONS, (kinds, low, high, max_step, speed_scale, rate), strict=True)
        overrides = {name: value for name, value in arguments if value is not None}
        self.options: dict[str, Any] = policy.guard_options | overrides
        if speed_scale is not None and speed_scale <= 1:
            self.options["speed_scale"] = min(speed_scale, policy.guard_options.get("speed_scale", 1))

        spec = replace(policy.spec, actions=apply_kinds(policy.spec.actions, self.options.get("kinds")))
        self.names = np.array([dim.name for dim in spec.actions])
        self.kinds = [dim.kind for dim in spec.actions]
        self._is_unknown = np.array(self.kinds) == "unknown"
        if require_kinds:
            self.require_kinds()
        limit_options = {name: value for name, value in self.options.items() if name != "kinds"}
        limits = compute_limits(spec, statistics, **limit_options)
        self.spec = replace(spec, rate=self.options.get("rate", spec.rate))
        self.low = limits.low
        self.high = limits.high
        self.step = limits.max_step
        self.max_tracking_error = limits.max_tracking_error
        self._is_rate = np.array([dim.is_rate for dim in spec.actions])
        self._is_measured = np.array([source is not None for source in statistics.measured_by]) & ~self._is_rate
        self.is_position = (np.array(self.kinds) == "position") | self._is_measured
        # A binary dimension, such as a gripper, reaches its midpoint from anywhere in its range within one `max_step`.
        self._is_binary = self.is_position & (2 * self.step >= self.high - self.low)
        self._observation_range = ObservationRange(statistics.vectors)

        self.rotation_dims = [
            (representation, dims) for representation, dims in statistics.rotation_dims if not self._is_rate[dims].any()
        ]
        self._spatial_rotations = [
            (representation, dims) for representation, dims in self.rotation_dims if representation not in PERIODS
        ]
        self._angle_dims = np.flatnonzero(limits.periods)
        self._periods = limits.periods[self._angle_dims]
        self._convention_centers = np.array(
            [
                find_convention_center(statistics.low[dim], statistics.high[dim], limits.periods[dim])
                for dim in self._angle_dims
            ]
        )
        with np.errstate(invalid="ignore"):  # NaN for an unbounded angle
            self._arc_centers = (self.low + self.high)[self._angle_dims] / 2

    def require_kinds(self) -> None:
        """Raise `InputError` unless every action's kind is declared."""
        require(
            not self._is_unknown.any(),
            f"Is {', '.join(self.names[self._is_unknown])} a position, a delta or a velocity? The hold action depends "
            "on it, so no robot is driven. Declare it with --action-kinds, or in Python with kinds=.",
        )

    def get_limits(self) -> tuple[PolicySpec, DatasetStatistics]:
        """Return the policy's spec and statistics with this guard's options applied, as another guard's defaults."""
        low = self.low.copy()
        high = self.high.copy()
        arcs = []
        for dim, period in zip(self._angle_dims.tolist(), self._periods.tolist(), strict=True):
            arcs.append((dim, float(low[dim]), float(high[dim])) if np.isfinite(low[dim]) else (dim, 0.0, period))
            low[dim] = self.dataset_statistics.low[dim]
            high[dim] = self.dataset_statistics.high[dim]
        return self.spec, replace(
            self.dataset_statistics,
            low=low.tolist(),
            high=high.tolist(),
            max_step=self.step.tolist(),
            max_tracking_error=self.max_tracking_error.tolist(),
            arcs=arcs,
        )

    def list_limits(self) -> tuple[DimensionLimits, ...]:
        """Return the kind and effective limits of each action dimension. ``str(guard)`` formats them as a table."""
        sources = self.dataset_statistics.measured_by
        representations = {dim: representation for representation, dims in self.rotation_dims for dim in dims}
        return tuple(
            DimensionLimits(
                dim.name,
                dim.kind,
                dim.unit,
                float(self.low[index]) if np.isfinite(self.low[index]) else None,
                float(self.high[index]) if np.isfinite(self.high[index]) else None,
                float(self.step[index]),
                float(self.step[index] * self.spec.rate) if self.spec.rate else None,
                representations.get(index),
                f"{source[0]}[{source[1]}]" if source and self._is_measured[index] else None,
            )
            for index, (dim, source) in enumerate(zip(self.spec.actions, sources, strict=True))
        )

    def __str__(self) -> str:
        return format_limits(self.list_limits())

    def check(self, observation: Mapping[str, Array]) -> None:
        """Raise `InputError` if a vector of a validated frame or history is far outside the training data."""
        self._observation_range.validate_observation(observation)

    def pose(self, observation: Mapping[str, ArrayLike]) -> Array:
        """Return the action ``(A,)`` that stays at the position in one frame, with NaN for unmeasured dimensions."""
        measured = [
            np.nan if source is None else np.ravel(observation[source[0]])[source[1]]
            for source in self.dataset_statistics.measured_by
        ]
        return np.where(self._is_rate, 0.0, measured)

    def get_initial_action(self, observation: Mapping[str, ArrayLike], pose: ArrayLike | None = None) -> Array:
        """Return the action ``(A,)`` against which an episode's first action is clipped.

        Args:
            observation: One frame, which gives the measured pose.
            pose: The robot's position as an action ``(A,)``, which overrides the measured pose.

        Raises:
            InputError: `pose` is invalid, or is omitted although a position is unmeasured.
        """
        if pose is not None:
            return np.where(self._is_rate, 0.0, self.validate_action("pose", pose))
        self.require_measured("Pass the robot's position, as an action, with reset(pose=...).")
        return self.pose(observation)

    def require_measured(self, remedy: str) -> None:
        """Raise `InputError`, ending in `remedy`, unless observations suffice to clip a first action."""
        is_unmeasured = self.is_position & ~self._is_measured & ~self._is_binary
        require(
            not is_unmeasured.any(),
            f"No observation measures {', '.join(self.names[is_unmeasured])}, so the first move could jump. {remedy}",
        )

    def validate_action(self, name: str, action: ArrayLike) -> Array:
        """Return `action` as a finite ``(A,)``, or raise an `InputError` that refers to it as `name`."""
        values = broadcast_option(name, action, self.spec)
        require(np.isfinite(values).all(), f"The {name} is not finite: {values}.")
        return values

    def hold(self, previous: Array) -> Array:
        """Return the hold action ``(A,)``. Positions repeat `previous`, not the measurement, to maintain grip force."""
        self.require_kinds()
        return np.where(self.is_position, previous, 0).astype(np.float32)

    def get_max_step(self, step_index: int) -> Array:
        """Return the maximum change ``(A,)`` at control step `step_index` of an episode."""
        if step_index >= RAMP_STEP_COUNT - 1:
            return self.step
        return np.where(self.is_position, self.step * (step_index + 1) / RAMP_STEP_COUNT, self.step)

    def limit(self, action: Array, previous: Array, tick: int = RAMP_STEP_COUNT, step: Array | None = None) -> Array:
        """Clip actions. If `previous` is outside the range, the result approaches it by at most `max_step`.

        Args:
            action: ``(..., A)``, in the dataset's units.
            previous: The preceding actions ``(..., A)``, with NaN where they are unknown.
            tick: The index of the control step in the episode, which determines the ramp.
            step: A maximum change ``(A,)`` that overrides the guard's.

        Returns:
            float32 ``(..., A)``.

        Raises:
            NonFiniteError: `action` is not finite.
        """
        if not np.isfinite(action).all():
            raise NonFiniteError(f"The action {action} is not finite, and is rejected.")
        step = self.get_max_step(tick) if step is None else step
        if len(self._angle_dims):
            action, previous = self._unwrap_angles(action, previous)
        target = np.minimum(np.maximum(action, self.low), self.high)
        lower = previous - step
        upper = previous + step
        if (is_missing := np.isnan(previous)).any():
            lower = np.where(is_missing, np.where(self._is_binary, self.high - self.step, -np.inf), lower)
            upper = np.where(is_missing, np.where(self._is_binary, self.low + self.step, np.inf), upper)
        unwrapped = unwrap_rotations(target, previous, self._spatial_rotations) if self._spatial_rotations else target
        clipped = np.minimum(np.maximum(unwrapped, lower), upper)
        if self._spatial_rotations:
            clipped = normalize_rotations(clipped, target, previous, self._spatial_rotations)
        if len(self._angle_dims):
            clipped[..., self._angle_dims] = wrap_angles(
                clipped[..., self._angle_dims], self._convention_centers, self._periods
            )
        return clipped.astype(np.float32)

    def _unwrap_angles(self, action: Array, previous: Array) -> tuple[Array, Array]:
        """Return copies between which linear interpolation stays on the arc or, without one, is the shortest path."""
        action = np.array(action, np.float64)
        previous = np.array(previous, np.float64)
        centers = np.where(
            np.isnan(self._arc_centers), np.nan_to_num(previous[..., self._angle_dims]), self._arc_centers
        )
        for values in (action, previous):
            values[..., self._angle_dims] = wrap_angles(values[..., self._angle_dims], centers, self._periods)
        return action, previous

    def compute_distance(self, action: Array, previous: Array) -> Array:
        """Return the absolute change ``(..., A)`` in each dimension, along the shortest path for rotations."""
        unwrapped = unwrap_rotations(action, previous, self.rotation_dims) if self.rotation_dims else action
        return np.abs(unwrapped - previous)

    def is_altered(self, action: Array, clipped: Array) -> Array:
        """Return a mask ``(..., A)`` of where `clipped` differs from `action` by more than rounding error."""
        return self.compute_distance(clipped, action) > 1e-5 * (1 + np.abs(action))

    def project_plan(self, plan: Array, previous: Array, step_index: int, history: Mapping[str, Array]) -> Array:
        """Project `plan` ``(N, A)`` onto the policy's constraints from `history`, within the guard's limits."""
        if self.projection is None:
            return plan
        max_steps = np.array([self.get_max_step(step_index + offset) for offset in range(self.spec.horizon)])
        return self.projection(history, plan, np.array([self.low, self.high]), previous, max_steps)

    def clip_sequence(self, chunk: Array, previous: Array, tick: int = RAMP_STEP_COUNT) -> Array:
        """Apply `limit` to consecutive actions.

        Args:
            chunk: ``(N, A)``.
            previous: The action ``(A,)`` before the first.
            tick: The index of the first action's control step in the episode.

        Returns:
            float32 ``(N, A)``.
        """
        clipped = np.empty(chunk.shape, np.float32)
        for index, action in enumerate(chunk):
            previous = self.limit(action, previous, tick + index)
            clipped[index] = previous
        return clipped

    def clip_chunk(self, chunk: Array, observation: Mapping[str, ArrayLike]) -> Array:
        """Clip `chunk` ``(N, A)`` when the previous action is unknown.

        The first position stays within the training data's tracking error of the pose in the frame `observation`.
        """
        pose = np.where(self.is_position, self.pose(observation), np.nan)
        first = self.limit(chunk[0], pose, step=self.max_tracking_error)
        return np.concatenate([first[None], self.clip_sequence(chunk[1:], first)])

    def constrain_chunk(self, chunk: Array, history: Mapping[str, Array], previous: Array | None = None) -> Array:
        """Project and clip `chunk` ``(horizon, A)`` for `history` ``{key: (n_obs, ...)}``, after `previous`."""
        newest = {key: frames[-1] for key, frames in history.items()}
        if previous is None and self.projection is None:
            return self.clip_chunk(chunk, newest)
        previous = self.pose(newest) if previous is None else previous
        return self.clip_sequence(self.project_plan(chunk, previous, RAMP_STEP_COUNT, history), previous)
