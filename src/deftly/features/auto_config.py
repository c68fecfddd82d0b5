"""Infers the roles of state and action dimensions from their values. Needs no torch."""

from collections.abc import Mapping, Sequence

import numpy as np

from deftly.specs import Array
from deftly.transforms.feature_spec import TerminalStateFeature
from deftly_runtime.rotations import wrap_angles

MAX_SAMPLE_COUNT = 20_000
MAX_TRACKING_ERROR = 0.5
"""A state column tracks an action if their RMS difference is below this fraction of the action's std."""
MAX_TERMINAL_STD = 0.2
"""A column converges if the std of its terminal values is below this fraction of the std of all its values."""
TERMINAL_FEATURE_WIDTH = 1.5
"""In standard deviations of the terminal values."""
MAX_SLOW_STEP = 0.06
"""Joints are slow if one step moves them by less than this fraction of their std."""
MIN_EPISODE_COUNT = 10
NOISE_FLOOR = 1e-3
"""In the data's units. A narrower terminal-state feature would amplify sensor drift."""


def _center_angles(angles: Array, period: float) -> Array:
    """Wrap `angles` ``(N,)`` to within half a `period` of their circular mean."""
    return wrap_angles(angles, _compute_circular_mean(angles, period), period)


def _compute_circular_mean(angles: Array, period: float) -> float:
    return float(np.angle(np.exp(2j * np.pi * angles / period).mean())) * period / (2 * np.pi)


def _sample_rows(row_count: int) -> Array:
    return np.random.default_rng(0).permutation(row_count)[:MAX_SAMPLE_COUNT]


def find_tracked_columns(
    states: Array, actions: Array, periods: Mapping[int, float], same_name_columns: Sequence[int | None]
) -> tuple[int | None, ...]:
    """Return, for each action dimension, the state column that tracks it in the same units, or None.

    Args:
        states: ``(N, D)``.
        actions: ``(N, A)``.
        periods: The period of each action dimension that is an angle.
        same_name_columns: For each action dimension, the state column of the same name. It is preferred, and may have
            twice the tracking error.
    """
    rows = _sample_rows(len(states))
    states = states[rows]
    tracked_columns: list[int | None] = []
    for dim, values in enumerate(actions[rows].T):
        differences = states - values[:, None]
        if dim in periods:
            differences = wrap_angles(differences, period=periods[dim])
            values = _center_angles(values, periods[dim])
        errors = np.sqrt(np.square(differences, dtype=np.float64).mean(0))
        max_error = MAX_TRACKING_ERROR * values.std(dtype=np.float64)
        preferred_column = same_name_columns[dim]
        if preferred_column is not None and errors[preferred_column] < 2 * max_error:
            tracked_columns.append(preferred_column)
        else:
            tracked_columns.append(int(errors.argmin()) if errors.min() < max_error else None)
    return tuple(tracked_columns)


def find_slow_columns(
    states: Array, ends: Array, columns: Sequence[int], periods: Mapping[int, float]
) -> tuple[tuple[int, float], ...]:
    """Return each non-constant one of `columns` with its RMS step, or nothing if the steps exceed `MAX_SLOW_STEP`."""
    rows = np.setdiff1d(_sample_rows(len(states)), ends - 1)
    if not (len(rows) and columns):
        return ()
    current = states[rows][:, columns].astype(np.float64)
    following = states[rows + 1][:, columns].astype(np.float64)
    for index, column in enumerate(columns):
        if column in periods:
            current[:, index] = _center_angles(current[:, index], periods[column])
            following[:, index] = wrap_angles(following[:, index], current[:, index], periods[column])
    steps = np.sqrt(np.square(following - current).mean(0))
    stds = current.std(0)
    is_moving = steps > 1e-4 * np.maximum(stds, NOISE_FLOOR)
    if not is_moving.any() or np.median(steps[is_moving] / (stds[is_moving] + 1e-30)) > MAX_SLOW_STEP:
        return ()
    # As in normalization, the gain of a joint that only jitters is bounded.
    steps = np.maximum(steps, np.median(steps[is_moving]) / 10)
    return tuple((columns[index], float(steps[index])) for index in np.flatnonzero(is_moving).tolist())


def find_terminal_state_features(
    states: Array, ends: Array, periods: Mapping[int, float]
) -> tuple[TerminalStateFeature, ...]:
    """Return the columns that vary widely but converge to one value, near which a task needs the most precision."""
    if len(ends) < MIN_EPISODE_COUNT:
        return ()
    features = []
    rows = _sample_rows(len(states))
    for column in range(states.shape[1]):
        terminal_values = states[ends - 1, column].astype(np.float64)
        values = states[rows, column].astype(np.float64)
        if column in periods:
            mean = _compute_circular_mean(terminal_values, periods[column])
            terminal_values = wrap_angles(terminal_values, mean, periods[column])
            values = wrap_angles(values, mean, periods[column])
        center = np.median(terminal_values)
        terminal_std = 1.48 * np.median(np.abs(terminal_values - center))  # from the MAD, to ignore failed episodes
        # A column with identical terminal values is a flag or a hard stop, and needs no extra resolution.
        if max(values.std() / 1000, NOISE_FLOOR) < terminal_std < MAX_TERMINAL_STD * values.std():
            features.append(TerminalStateFeature(column, float(center), float(TERMINAL_FEATURE_WIDTH * terminal_std)))
    return tuple(features)
