"""The effective action limits: those of the training data, overridden by the user's options."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deftly_runtime.dataset_statistics import DatasetStatistics
from deftly_runtime.errors import InputError, require, require_range
from deftly_runtime.rotations import PERIODS
from deftly_runtime.specs import Array, PolicySpec

logger = logging.getLogger("deftly")

FULL_TURN_FRACTION = 0.9
"""An angle with no recorded arc is unbounded if its range is at least this fraction of a period."""


@dataclass(frozen=True)
class Limits:
    """Arrays ``(A,)``, in the actions' units."""

    low: Array
    high: Array
    """For a wrapping angle, the ends of an arc in unwrapped coordinates; infinite if it is unbounded."""
    max_step: Array
    """The largest change between consecutive actions."""
    max_tracking_error: Array
    """The largest distance of a command from the measured position."""
    periods: Array
    """The period of each wrapping angle, and 0 for the other dimensions."""


@dataclass(frozen=True)
class DimensionLimits:
    """What the guard enforces on one action dimension, in its unit. None means that there is no such limit."""

    name: str
    kind: str
    unit: str
    low: float | None
    high: float | None
    max_step: float
    max_change_per_second: float | None
    rotation: str | None
    """radians, degrees, rotvec or quaternion, if the dimension is clipped along the shortest path."""
    measured_by: str | None


def broadcast_option(name: str, values: Any, spec: PolicySpec) -> Array:
    """Return a writable float64 ``(A,)`` from a scalar, or from one value per action dimension."""
    try:
        return np.broadcast_to(np.asarray(values, np.float64), len(spec.actions)).copy()
    except (TypeError, ValueError):
        names = ", ".join(dim.name for dim in spec.actions)
        raise InputError(f"{name} needs one value, or one for each of {names}.") from None


def compute_limits(
    spec: PolicySpec,
    statistics: DatasetStatistics,
    *,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    max_step: ArrayLike | None = None,
    speed_scale: float = 1.0,
    rate: float | None = None,
) -> Limits:
    """Apply the options of `Guard`. `spec` has the final action kinds, and the rate of the training data."""
    require(0 < speed_scale <= 1, f"speed_scale must be above 0 and at most 1, not {speed_scale}: it only slows down.")
    require_range("rate", 1 if rate is None else rate, 0.001, 100_000)
    names = np.array([dim.name for dim in spec.actions])
    kinds = np.array([dim.kind for dim in spec.actions])
    is_rate = np.array([dim.is_rate for dim in spec.actions])
    periods = np.zeros(len(names))
    for representation, dims in statistics.rotation_dims:
        require(
            representation != "quaternion" or not is_rate[dims].any(),
            f"The quaternion {', '.join(names[dims])} is not a position, so zero cannot stop it. "
            "Train on rotation vectors.",
        )
        periods[dims] = np.where(is_rate[dims], 0, PERIODS.get(representation, 0))

    # A faster loop gets proportionally less motion per step. A slower one gets no more.
    rate_scale = min(spec.rate / rate, 1.0) if spec.rate and rate else 1.0
    lower, upper = _compute_default_range(statistics, is_rate, periods) * np.where(kinds == "delta", rate_scale, 1)
    step_limit = np.array(statistics.max_step, np.float64) * rate_scale
    tracking_limit = np.array(statistics.max_tracking_error, np.float64)
    lower = lower if low is None else broadcast_option("low", low, spec)
    upper = upper if high is None else broadcast_option("high", high, spec)
    if max_step is None:
        _reject_full_turn_steps(statistics, names, is_rate)
    else:
        default_limit = step_limit
        step_limit = broadcast_option("max_step", max_step, spec)
        tracking_limit = step_limit
        if (is_looser := step_limit > default_limit).any():
            hint = "To slow the robot down, use speed_scale."
            logger.warning("max_step raises the training data's limit for %s. %s", ", ".join(names[is_looser]), hint)
    require((lower <= upper).all(), f"low {lower} must not be above high {upper}, or NaN.")
    require((step_limit >= 0).all(), f"max_step must not be negative or NaN: {step_limit}.")
    can_stop = ~is_rate | ((lower <= 0) & (upper >= 0))
    require(can_stop.all(), f"The range of {', '.join(names[~can_stop])} must include 0, which is its hold action.")
    is_half_open = (periods > 0) & (np.isfinite(lower) != np.isfinite(upper))
    require(not is_half_open.any(), f"{', '.join(names[is_half_open])} wraps around, so pass both low and high.")

    is_unbounded = (periods > 0) & (upper - lower >= periods * (1 - 1e-3))
    range_scale = np.where(is_rate, speed_scale, 1)
    lower, upper = np.where(is_unbounded, [[-np.inf], [np.inf]], [lower * range_scale, upper * range_scale])
    return Limits(lower, upper, step_limit * speed_scale, tracking_limit * speed_scale, periods)


def _compute_default_range(statistics: DatasetStatistics, is_rate: Array, periods: Array) -> Array:
    """Return bounds ``(2, A)``. Those of a delta or a velocity always include zero, which stops it."""
    low = np.array(statistics.low, np.float64)
    high = np.array(statistics.high, np.float64)
    is_unbounded = (periods > 0) & (high - low >= FULL_TURN_FRACTION * periods)
    low[is_unbounded] = -np.inf
    high[is_unbounded] = np.inf
    for dim, start, end in statistics.arcs:
        if periods[dim]:
            low[dim] = start
            high[dim] = end
    return np.where(is_rate, [np.minimum(low, 0), np.maximum(high, 0)], [low, high])


def _reject_full_turn_steps(statistics: DatasetStatistics, names: Array, is_rate: Array) -> None:
    """A `max_step` of one period comes from an angle that was learned as a linear value, and limits nothing."""
    is_linear = ~is_rate
    for _, dims in statistics.rotation_dims:
        is_linear[dims] = False
    max_steps = np.array(statistics.max_step)
    widths = np.subtract(statistics.high, statistics.low)
    for period in PERIODS.values():
        is_full_turn = is_linear & (max_steps >= 0.95 * period) & (widths <= 1.01 * period)
        require(
            not is_full_turn.any(),
            f"{', '.join(names[is_full_turn])} jumps by a full turn in the training data, but was not learned as an "
            "angle. Train again into a new directory, with --angles if training does not report that it wraps. "
            "If it is not an angle, pass --max-step.",
        )


def format_limits(dimensions: tuple[DimensionLimits, ...]) -> str:
    """Return a text table with one row per action dimension."""
    rows = [("Action", "Kind", "Range", "Per step", "Per second", "Measured by")]
    for dim in dimensions:
        range_text = "any" if dim.low is None or dim.high is None else f"{dim.low:.4g} to {dim.high:.4g}"
        range_text += f" {dim.unit}" * (dim.unit != "unknown") + f" (wraps: {dim.rotation})" * bool(dim.rotation)
        per_second = "-" if dim.max_change_per_second is None else f"{dim.max_change_per_second:.4g}"
        rows.append((dim.name, dim.kind, range_text, f"{dim.max_step:.4g}", per_second, dim.measured_by or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if any(dim.kind == "unknown" for dim in dimensions):
        lines.append("No robot is driven while a kind is unknown. Declare the kinds with --action-kinds.")
    return "\n".join(lines)
