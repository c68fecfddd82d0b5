"""Finds the frames at which a signal, such as a gripper's command, switches. Episodes are concatenated to N frames."""

import re
from collections.abc import Sequence

import numpy as np

from deftly.specs import ActionDim, Array

_GRIPPER_NAME = re.compile("grip|finger|jaw|claw", re.IGNORECASE)


def find_crossings(signals: Array, ends: Array, reference: Array | None = None) -> Array:
    """Return a mask ``(N,)`` of the frames at which any of `signals` ``(N, K)`` crosses the middle of its range.

    The range is that of `reference` ``(M, K)``, if it is given.
    """
    low, high = np.quantile(signals if reference is None else reference, [0.02, 0.98], axis=0)
    normalized = (signals - low) / (high - low + 1e-12)
    starts = np.r_[0, ends[:-1]]
    # Hysteresis, so that noise near the middle gives one crossing.
    is_outside_band = np.abs(normalized - 0.5) > 0.1
    is_outside_band[starts] = True
    latest_indices = np.maximum.accumulate(np.where(is_outside_band, np.arange(len(normalized))[:, None], 0))
    is_high = np.take_along_axis(normalized > 0.5, latest_indices, 0)
    is_crossing = np.diff(is_high, axis=0, prepend=is_high[:1]).max(1)
    is_crossing[starts] = False
    return is_crossing


def find_gripper_events(dims: Sequence[ActionDim], actions: Array, ends: Array, reference: Array) -> Array:
    """Return a mask ``(N,)`` of the frames at which a gripper opens or closes.

    Grippers are the `dims` that are so named, or else those with exactly two values in `reference` ``(M, A)``.
    """
    columns = [index for index, dim in enumerate(dims) if _GRIPPER_NAME.search(dim.name)]
    columns = columns or [index for index, values in enumerate(reference.T) if len(np.unique(values)) == 2]
    return find_crossings(actions[:, columns], ends, reference[:, columns]) if columns else np.zeros(len(actions), bool)
