"""A parallel gripper in ACRONYM's frame: it approaches along +z, and its fingers close along x."""

from dataclasses import astuple, dataclass

import numpy as np

from deftly.errors import require, require_range
from deftly.specs import Array

PANDA_WIDTH = 0.08


@dataclass(frozen=True)
class Gripper:
    """The dimensions of a parallel gripper, in meters. The defaults are Franka's Panda hand."""

    width: float = PANDA_WIDTH
    """The distance between the open fingers."""
    finger: tuple[float, float, float] = (0.014, 0.018, 0.054)
    """One finger's size along x, y and z."""
    tip: float = 0.1122
    """The z coordinate of the fingertips."""
    palm: tuple[float, float, float] = (0.208, 0.0632, 0.092)
    """The palm's size along x, y and z."""
    palm_face: float = 0.066
    """The z coordinate of the palm's face, between the fingers."""
    palm_taper: float = 0.55
    """The face's size along y, as a fraction of the palm's."""
    force: float = 40.0
    """The closing force of each finger, in newtons."""

    def __post_init__(self) -> None:
        require_range("The gripper's width in meters", self.width, 0.01, 0.5)
        sizes = np.hstack([*self.finger, *self.palm, self.tip - self.palm_face, self.palm_taper, self.force])
        require(
            (sizes > 0).all() and np.isfinite(sizes).all(),
            f"finger, palm, palm_taper and force must be positive, and tip must exceed palm_face: {astuple(self)}.",
        )

    @property
    def scale(self) -> float:
        """The width relative to the Panda's. Network inputs are lengths divided by this."""
        return self.width / PANDA_WIDTH

    @property
    def pinch_z(self) -> float:
        """The z coordinate of the pinch point, the reference point between the fingers that networks predict."""
        return self.tip - 0.017 * self.scale

    def palm_corners(self) -> Array:
        """Return the vertices ``(12, 3)`` of the palm's convex hull, which tapers over its last two thirds."""
        half_x, half_y, length = np.multiply(self.palm, [0.5, 0.5, 1])
        face_z = self.palm_face
        sections = [(half_y, face_z - length), (half_y, face_z - 2 * length / 3), (half_y * self.palm_taper, face_z)]
        return np.array(
            [[x_sign * half_x, y_sign * y, z] for y, z in sections for x_sign in (-1, 1) for y_sign in (-1, 1)]
        )

    def outline(self) -> Array:
        """Return line segments ``(4, 2, 3)`` in the gripper frame, for visualization."""
        x = self.width / 2
        face_z = self.palm_face
        endpoints_xz = [
            [0, face_z - 0.05 * self.scale, 0, face_z],
            [-x, face_z, x, face_z],
            [-x, face_z, -x, self.tip],
            [x, face_z, x, self.tip],
        ]
        return np.insert(np.reshape(endpoints_xz, (4, 2, 2)), 1, 0, axis=2)


PANDA = Gripper()
