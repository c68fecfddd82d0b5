"""Adds to the declared geometry the angles and rotations that wrap around in the data. Needs no torch."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from deftly.data.wraparound import Wraparound, find_arc, find_wraparounds
from deftly.errors import require
from deftly.features.auto_config import find_tracked_columns
from deftly.specs import Array
from deftly.transforms.feature_spec import Geometry, Rotation
from deftly_runtime.rotations import PERIODS, unwrap_rotations

MAX_TRACKING_ERROR = 0.25
"""An observed rotation tracks an action's if the RMS difference of their components is below this."""


def find_undeclared_wraparounds(
    geometry: Geometry, values: Array, ends: Array, excluded: Collection[int] = ()
) -> list[Wraparound]:
    """Return the wraparounds of `values` ``(N, D)`` in columns that are neither in `geometry` nor `excluded`."""
    declared = chain(geometry.angles, geometry.rotation_columns, *geometry.points, *geometry.vectors, *geometry.poses)
    return find_wraparounds(values, ends, {*excluded, *declared})


def find_tracked_angles(
    state_geometry: Geometry, action_geometry: Geometry, states: Array, actions: Array, excluded: Collection[int]
) -> list[Wraparound]:
    """Return the dimensions of `actions` ``(N, A)`` that never wrap, but whose measurement in `states` ``(N, D)`` does.

    As real numbers, the two would differ by a period, and so would a first action that starts from the measurement.
    """
    wraparounds = []
    skipped_dims = {*excluded, *action_geometry.angles, *action_geometry.rotation_columns}
    for form, period in PERIODS.items():
        angles = states[:, [column for column in state_geometry.angles if state_geometry.get_period(column) == period]]
        dims = [dim for dim in range(actions.shape[1]) if dim not in skipped_dims and np.ptp(actions[:, dim]) < period]
        if angles.size and dims:
            periods = dict.fromkeys(range(len(dims)), period)
            columns = find_tracked_columns(angles, actions[:, dims], periods, [None] * len(dims))
            for dim, column in zip(dims, columns, strict=True):
                if column is not None and np.abs(angles[:, column] - actions[:, dim]).max() > period / 2:
                    wraparounds.append(Wraparound(form, (dim,)))
                    skipped_dims.add(dim)
    return wraparounds


def add_wraparounds(geometry: Geometry, wraparounds: Sequence[Wraparound]) -> Geometry:
    """Return `geometry` with `wraparounds` appended to its angles and rotations.

    A quaternion is read as xyzw. Any other order is a fixed rotation of R⁴, to which learning is invariant.
    """
    angles = [columns[0] for form, columns in wraparounds if form in PERIODS]
    degrees = [columns[0] for form, columns in wraparounds if form == "degrees"]
    rotations = [
        Rotation(columns, form.replace("quaternion", "xyzw")) for form, columns in wraparounds if form not in PERIODS
    ]
    return replace(
        geometry,
        angles=(*geometry.angles, *angles),
        degrees=(*(geometry.degrees or ()), *degrees) or None,
        rotations=(*geometry.rotations, *rotations),
    )


def describe_wraparound(wraparound: Wraparound, labels: Sequence[str]) -> str:
    names = ", ".join(labels[column] for column in wraparound.columns)
    if wraparound.form in PERIODS:
        return f"{names} wraps around at a full turn, so it is read as an angle in {wraparound.form}."
    return (
        f"{names} change sign together, so they are read as a {wraparound.form.replace('rotvec', 'rotation vector')}."
    )


def find_tracking_rotation(
    rotation: Rotation, state_geometry: Geometry, states: Array, actions: Array
) -> Rotation | None:
    """Return the rotation in `states` ``(N, D)`` that tracks `rotation` of `actions` ``(N, A)``, or None."""
    rotation_dims = [("rotvec" if rotation.form == "rotvec" else "quaternion", list(range(len(rotation.columns))))]
    errors = {}
    for candidate in state_geometry.rotations:
        if candidate.form == rotation.form:
            measured = states[:, candidate.columns]
            differences = unwrap_rotations(actions[:, rotation.columns], measured, rotation_dims) - measured
            errors[candidate] = float(np.sqrt(np.square(differences).mean()))
    best = min(errors, key=errors.__getitem__, default=None)
    return best if best is not None and errors[best] < MAX_TRACKING_ERROR else None


def find_angle_centers(
    geometry: Geometry, actions: Array, relative_indices: Sequence[int | None]
) -> tuple[float, ...] | None:
    """Return `FeatureSpec.angle_centers`: the midpoint of each absolute angle's arc, farthest from the branch cut."""
    centers = [0.0] * len(relative_indices)
    for dim, period in geometry.periods.items():
        require(
            np.ptp(actions[:, dim]) <= 1.01 * period,
            f"action[{dim}] spans more than a turn, so it does not wrap at {period:.4g}. Remove it from --angles, or "
            "add :degrees if that is its unit.",
        )
        centers[dim] = sum(find_arc(actions[:, dim], period)) / 2 if relative_indices[dim] is None else 0.0
    return tuple(centers) if any(centers) else None
