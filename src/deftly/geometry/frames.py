"""Rigid coordinate frames in 2D and 3D.

Matrix products are written as sums of elementwise products, which stay in float32 under autocast.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deftly.geometry import lazy_roma as roma


class Frame(NamedTuple):
    """A pose in the world frame: `origin` is ``(..., D)``, and the columns of `axes` ``(..., D, D)`` are its axes."""

    origin: Tensor
    axes: Tensor

    @classmethod
    def from_pose(cls, pose: Tensor) -> "Frame":
        """`pose` is ``(..., 3)``: x, y and an angle in radians; or ``(..., 7)``: x, y, z and an xyzw quaternion."""
        if pose.shape[-1] == 7:
            return cls(pose[..., :3], roma.unitquat_to_rotmat(roma.quat_normalize(pose[..., 3:])))
        cos = pose[..., 2:].cos()
        sin = pose[..., 2:].sin()
        return cls(pose[..., :2], torch.cat([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2)))

    def rotate_to_local(self, world: Tensor) -> Tensor:
        """Rotate a vector ``(..., D)`` from the world frame into this frame."""
        return (self.axes * world.unsqueeze(-1)).sum(-2)

    def rotate_to_world(self, local: Tensor) -> Tensor:
        """Rotate a vector ``(..., D)`` from this frame into the world frame."""
        return (self.axes * local.unsqueeze(-2)).sum(-1)

    def transform_to_local(self, world: Tensor) -> Tensor:
        """Transform a point ``(..., D)`` from the world frame into this frame."""
        return self.rotate_to_local(world - self.origin)

    def get_leading_axes(self) -> list[Tensor]:
        """Return the first D - 1 axes, which determine the rotation: cosine and sine in 2D, the 6D encoding in 3D."""
        return list(self.axes.unbind(-1)[:-1])


def wrap_angle(angle: Tensor, period: Tensor | float = 2 * torch.pi) -> Tensor:
    """Wrap `angle` into ``[-period / 2, period / 2]``."""
    return angle - period * torch.round(angle / period)
