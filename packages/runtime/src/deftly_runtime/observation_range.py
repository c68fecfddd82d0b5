"""Rejects vector observations that are far outside the training data, such as those in another unit."""

from collections.abc import Mapping

import numpy as np

from deftly_runtime.dataset_statistics import FeatureRange
from deftly_runtime.errors import InputError
from deftly_runtime.specs import Array
from deftly_runtime.validation import get_observation

MIN_NORM_FACTOR = 10.0
"""A vector is rejected if its norm is this many times smaller than any in training."""
_UNIT_CONVERSIONS = {
    "degrees, not radians": np.pi / 180,
    "radians, not degrees": 180 / np.pi,
    "millimeters, not meters": 1e-3,
    "meters, not millimeters": 1e3,
}


class ObservationRange:
    def __init__(self, features: Mapping[str, FeatureRange]) -> None:
        self._features = features
        self._bounds = {key: _compute_bounds(feature) for key, feature in features.items()}

    def validate_observation(self, observation: Mapping[str, Array]) -> None:
        for key, (low, high) in self._bounds.items():
            values = np.reshape(get_observation(observation, key), (-1, len(low)))
            feature = self._features[key]
            if (is_outside := (values < low) | (values > high)).any():
                row, dim = np.argwhere(is_outside)[0]
                name = f"{key}[{dim}]" + (f" ({feature.names[dim]})" if feature.names else "")
                problem = f"{name} is {values[row, dim]:.4g}, but was {feature.low[dim]:.4g} to {feature.high[dim]:.4g}"
            elif (norms := np.linalg.norm(values, axis=1)).min() * MIN_NORM_FACTOR < feature.min_norm:
                row = norms.argmin()
                problem = f"{key} has the norm {norms[row]:.3g}, but never less than {feature.min_norm:.3g}"
            else:
                continue
            raise InputError(f"{problem} in training. {_get_unit_hint(values[row], feature)}")


def _compute_bounds(feature: FeatureRange) -> tuple[Array, Array]:
    """Return bounds that accept a fallen object or a drifting sensor, and reject another unit."""
    low = np.array(feature.low)
    high = np.array(feature.high)
    magnitudes = np.maximum(np.abs(low), np.abs(high))
    min_margin = max(2 * min(magnitudes.max(), 1) or 2, 0.03 * magnitudes.max())
    margin = np.maximum(np.maximum(2 * (high - low), magnitudes), min_margin)
    return low - margin, high + margin


def _get_unit_hint(values: Array, feature: FeatureRange) -> str:
    low = np.array(feature.low)
    high = np.array(feature.high)
    tolerance = (high - low) / 2 + 1e-3
    for description, factor in _UNIT_CONVERSIONS.items():
        # A gripper often has a unit of its own, so most dimensions are enough.
        is_in_range = (values * factor >= low - tolerance) & (values * factor <= high + tolerance)
        if is_in_range.mean() > 0.7 and np.linalg.norm(values * factor) >= feature.min_norm / 2:
            return f"It may be in {description}."
    return "Check its unit and the order of its dimensions."
