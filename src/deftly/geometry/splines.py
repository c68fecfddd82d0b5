"""Clamped uniform cubic B-splines on [0, 1]: each interpolates its end control points and stays in the convex hull."""

from functools import cache

import numpy as np

from deftly.specs import Array


@cache
def compute_basis(control_count: int, sample_count: int, derivative: int = 0) -> Array:
    """Return ``(sample_count, control_count)``, which maps control points to a `derivative` at uniform times."""
    knots = np.r_[0, 0, 0, np.linspace(0, 1, control_count - 2), 1, 1, 1]
    times = np.linspace(0, 1, sample_count)[:, None]
    values = np.eye(control_count + 3)[np.minimum(np.searchsorted(knots, times[:, 0], "right") - 1, control_count - 1)]
    for degree in (1, 2, 3):  # the Cox-de Boor recursion, whose last `derivative` iterations differentiate
        spans = knots[degree:] - knots[:-degree]
        values = values / np.where(spans > 0, spans, 1)
        if degree > 3 - derivative:
            values = -degree * np.diff(values)
        else:
            values = (times - knots[: -degree - 1]) * values[:, :-1] + (knots[degree + 1 :] - times) * values[:, 1:]
    return values


@cache
def compute_fit_matrix(control_count: int, sample_count: int) -> Array:
    """Return ``(control_count, sample_count)``, which maps uniform samples to least-squares control points."""
    return np.linalg.pinv(compute_basis(control_count, sample_count))


def compute_line_control_points(start: Array, goal: Array, control_count: int) -> Array:
    """Return control points ``(control_count, D)`` of the constant-speed line from `start` to `goal`."""
    fractions = (compute_fit_matrix(control_count, 4 * control_count) @ np.linspace(0, 1, 4 * control_count)).round(9)[
        :, None
    ]
    return (1 - fractions) * start + fractions * goal


def fit_control_points(path: Array, control_count: int) -> Array:
    """Fit ``(control_count, D)`` to the polyline `path` ``(K, D)``, at about constant speed and with the same ends."""
    arc_lengths = np.r_[0, np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum()]
    uniform_lengths = np.linspace(0, arc_lengths[-1], 4 * control_count)
    resampled = np.stack([np.interp(uniform_lengths, arc_lengths, column) for column in path.T], 1)
    return np.r_[path[:1], (compute_fit_matrix(control_count, 4 * control_count) @ resampled)[1:-1], path[-1:]]
