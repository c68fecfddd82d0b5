"""The joints of a kinematic tree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from deftly.specs import Array


@dataclass(frozen=True, eq=False)
class Joint:
    name: str
    kind: str
    parent: str
    child: str
    origin: Array
    axis: Array
    hard_limits: Array
    """``(2,)``: the lower and upper position limits, in radians or meters."""
    planning_limits: Array
    """``(2,)``: the range that plans use: the soft limits, or without them ±2π, within `hard_limits`."""
    max_velocity: float
    max_acceleration: float | None
    mimic: tuple[str, float, float] | None

    def compute_transform(self, value: float) -> Array:
        """Return the ``(4, 4)`` displacement of the child link at the joint position `value`."""
        transform = np.eye(4)
        if self.kind == "prismatic":
            transform[:3, 3] = value * self.axis
        elif self.kind != "fixed":
            transform[:3, :3] = Rotation.from_rotvec(value * self.axis).as_matrix()
        return transform


def find_chain(joints: Sequence[Joint], link: str) -> list[Joint]:
    """Return the joints from the root to `link`, fixed ones included. `joints` must list parents first."""
    chain = []
    for joint in reversed(joints):
        if joint.child == link:
            chain.append(joint)
            link = joint.parent
    return chain[::-1]
