"""Detects the columns in which a continuous rotation is stored with discontinuities: angle wraps and sign flips."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from deftly.specs import Array
from deftly_runtime.rotations import PERIODS, flip_rotation_vector, wrap_angles

MAX_RESIDUAL_TURNS = 1 / 6
"""The largest true motion in a step that wraps, as a fraction of a full revolution."""
MAX_RESIDUAL_STEPS = 3.0
"""The same limit, as a multiple of the largest change in a step that does not wrap."""
MIN_EXPLAINED_FRACTION = 0.8
"""The fraction of a column's large jumps that must be wraps. The others may be outliers."""
BLOCK_ROWS = 4096


class Wraparound(NamedTuple):
    form: str
    """radians, degrees, rotvec or quaternion."""
    columns: tuple[int, ...]


def find_wraparounds(values: Array, ends: Array, excluded: Collection[int] = ()) -> list[Wraparound]:
    """Find the wraparounds of `values` ``(N, D)`` within episodes, ignoring the columns `excluded`.

    Only an observed crossing counts: a joint that merely spans most of a revolution may have hard stops.
    """
    used_columns = set(excluded)
    rows = np.delete(np.arange(len(values)), ends - 1)
    if not len(rows):
        return []
    max_steps = np.zeros(values.shape[1])
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        max_steps = np.maximum(max_steps, np.abs(values[block + 1] - values[block]).max(0))

    def list_windows(size: int, min_jump: float) -> list[tuple[int, ...]]:
        """List the groups of `size` adjacent unused columns whose vector may jump by `min_jump`."""
        windows = (tuple(range(first, first + size)) for first in range(values.shape[1] - size + 1))
        return [
            window
            for window in windows
            if used_columns.isdisjoint(window) and np.linalg.norm(max_steps[list(window)]) > min_jump
        ]

    wraparounds = []
    for form, size, min_jump, compute_score in (
        ("quaternion", 4, 2**0.5, _score_quaternion),
        ("rotvec", 3, np.pi, _score_rotvec),
    ):
        scored = [(compute_score(values[:, window], rows), window) for window in list_windows(size, min_jump)]
        for _, window in sorted((residual, window) for residual, window in scored if residual is not None):
            if used_columns.isdisjoint(window):
                wraparounds.append(Wraparound(form, window))
                used_columns.update(window)
    for (column,) in list_windows(1, np.pi):
        for form, period in PERIODS.items():
            if period / 2 < max_steps[column] and np.ptp(values[:, column]) <= 1.01 * period:
                steps = values[rows + 1, column].astype(np.float64) - values[rows, column]
                if _are_wraps(np.abs(steps), np.abs(wrap_angles(steps, period=period)), period):
                    wraparounds.append(Wraparound(form, (column,)))
    return wraparounds


def _are_wraps(steps: Array, residuals: Array, period: float) -> bool:
    """Return whether the `steps` ``(N,)`` above `period` / 2 leave small `residuals`, unlike a binary dimension's."""
    is_jump = steps > period / 2
    if not is_jump.any() or is_jump.all():
        return False
    limit = min(MAX_RESIDUAL_TURNS * period, max(MAX_RESIDUAL_STEPS * steps[~is_jump].max(), period / 360))
    return bool((residuals[is_jump] <= limit).mean() >= MIN_EXPLAINED_FRACTION)


def _score_quaternion(values: Array, rows: Array) -> float | None:
    """Return the mean unit-norm error of `values` ``(N, 4)``, or None unless they are quaternions that change sign."""
    for sample in (values[:: len(values) // 64 + 1], values):  # a sparse sample first, for speed
        errors = np.abs(np.linalg.norm(sample, axis=1) - 1)
        if errors.max() > 0.02:
            return None
    steps, residuals = (np.linalg.norm(values[rows + 1] + sign * values[rows], axis=1) for sign in (-1, 1))
    # A gripper command of ±1 beside small deltas also has unit norm.
    has_binary_column = (np.abs(np.abs(values) - 1) < 1e-6).all(0).any()
    return float(errors.mean()) if not has_binary_column and _are_wraps(steps, residuals, 2 * np.sqrt(2)) else None


def _score_rotvec(values: Array, rows: Array) -> float | None:
    """Return the mean residual of the flips in `values` ``(N, 3)``, or None unless a rotation vector fits best."""
    if np.abs(values[:: len(values) // 64 + 1]).max() > 2 * np.pi:
        return None
    before = values[rows]
    after = values[rows + 1]
    steps, residuals = (np.linalg.norm(end - before, axis=1) for end in (after, flip_rotation_vector(after)))
    if not _are_wraps(steps, residuals, 2 * np.pi):
        return None
    is_jump = steps > np.pi
    angle_residual = np.linalg.norm(wrap_angles((after - before)[is_jump]), axis=1).mean()
    return float(residuals[is_jump].mean()) if residuals[is_jump].mean() < 0.8 * angle_residual else None


def find_arc(angles: Array, period: float) -> tuple[float, float]:
    """Return the start and end of the shortest arc containing `angles` ``(N,)``. The start is within ±`period` / 2."""
    sorted_angles = np.sort(wrap_angles(angles.astype(np.float64), period=period))
    gaps = np.diff(sorted_angles, append=sorted_angles[0] + period)
    start = sorted_angles[(gaps.argmax() + 1) % len(sorted_angles)]
    return float(start), float(start + period - gaps.max())
