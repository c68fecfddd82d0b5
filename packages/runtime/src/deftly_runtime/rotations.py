"""Rotation representations that are not unique. Unwrapping them makes a clipped action follow the shortest path."""

from collections.abc import Sequence

import numpy as np

from deftly_runtime.specs import Array

RotationDims = Sequence[tuple[str, list[int]]]
PERIODS = {"radians": 2 * np.pi, "degrees": 360.0}


def wrap_angles(angle: Array, center: Array | float = 0.0, period: Array | float = 2 * np.pi) -> Array:
    """Return the equivalent angle in ``[center - period / 2, center + period / 2)``."""
    return angle - period * np.floor((angle - center) / period + 0.5)


def flip_rotation_vector(vector: Array) -> Array:
    """Return the equivalent rotation vector ``(..., 3)`` about the opposite axis."""
    return vector * (1 - 2 * np.pi / np.maximum(np.linalg.norm(vector, axis=-1, keepdims=True), 1e-6))


def find_convention_center(low: float, high: float, period: float) -> float:
    """Return the center of the interval, one `period` wide, into which data from `low` to `high` wraps its angles."""
    midpoint = (low + high) / 2
    center = round(2 * midpoint / period) * period / 2
    return center if max(high - center, center - low) <= 0.501 * period else midpoint


def unwrap_rotations(actions: Array, previous: Array, rotation_dims: RotationDims) -> Array:
    """Return `actions` ``(..., A)`` with each rotation replaced by its equivalent that is closest to `previous`."""
    actions = actions.copy()
    for representation, dims in rotation_dims:
        value = actions[..., dims]
        reference = previous[..., dims]
        if representation in PERIODS:
            equivalent = wrap_angles(value, reference, PERIODS[representation])
        else:
            equivalent = flip_rotation_vector(value) if representation == "rotvec" else -value
        distance = np.square(value - reference).sum(-1, keepdims=True)
        is_closer = np.square(equivalent - reference).sum(-1, keepdims=True) < distance
        actions[..., dims] = np.where(is_closer, equivalent, value)
    return actions


def normalize_rotations(actions: Array, targets: Array, previous: Array, rotation_dims: RotationDims) -> Array:
    """Return `actions` ``(..., A)``, which lie between `previous` and `targets`, in the convention of those two.

    Quaternions get unit norm. A rotation vector's norm is at most π if the norms of both endpoints are.
    """
    actions = unwrap_rotations(actions, targets, rotation_dims)
    for representation, dims in rotation_dims:
        values = actions[..., dims]
        norms = np.linalg.norm(values, axis=-1, keepdims=True)
        if representation == "quaternion":
            actions[..., dims] = values / np.maximum(norms, 1e-9)
        else:
            end_norms = [np.linalg.norm(end[..., dims], axis=-1, keepdims=True) for end in (targets, previous)]
            is_too_long = (norms > np.pi) & (np.fmax(*end_norms) <= np.pi + 1e-5)
            actions[..., dims] = np.where(is_too_long, flip_rotation_vector(values), values)
    return actions
