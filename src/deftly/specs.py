"""The runtime's spec types, which every layer shares, and functions that format and compare their values."""

import math

from deftly_runtime.specs import ActionDim as ActionDim
from deftly_runtime.specs import ActionKind as ActionKind
from deftly_runtime.specs import Array as Array
from deftly_runtime.specs import Modality as Modality
from deftly_runtime.specs import ModalitySpec as ModalitySpec
from deftly_runtime.specs import PolicySpec as PolicySpec

VALUE_RANGE = 10.0
"""Reinforcement learning scales rewards so that no return is larger than this."""


def describe_shapes(shapes: dict[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{key} {tuple(shape)}" for key, shape in shapes.items())


def is_same_rate(rate: float | None, other_rate: float | None) -> bool:
    """Return whether two rates in Hz agree within 2%, or either is unknown."""
    return not (rate and other_rate) or math.isclose(rate, other_rate, rel_tol=0.02)
