"""Detects discrete action dimensions. Needs no torch."""

import numpy as np

from deftly.specs import Array

MAX_SAMPLE_COUNT = 20_000
MAX_DISCRETE_VALUES = 4


def is_discrete(values: Array) -> bool:
    """Whether `values` ``(N,)`` take only a few distinct values, as a gripper's open and closed do."""
    indices = np.random.default_rng(0).permutation(len(values))[:MAX_SAMPLE_COUNT]
    return len(np.unique(values[indices])) <= MAX_DISCRETE_VALUES
