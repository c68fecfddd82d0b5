"""Constraints on a grasp's approach direction and pinch point. They restrict the prior, and filter the samples."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from torch import Tensor

from deftly.errors import require, require_range
from deftly.geometry import lazy_roma as roma
from deftly.grasping.clouds import LENGTH_SCALE, CanonicalCloud
from deftly.grasping.gripper import Gripper
from deftly.specs import Array

PART_RADIUS = 0.025
"""The maximum distance in meters from a part's observed points to the pinch point."""


@dataclass(frozen=True)
class GraspConstraints:
    direction: Array | None = None
    """``(3,)``: the unit approach direction."""
    tolerance: float = 0.0
    """The maximum angle to `direction`, in radians."""
    centers: Array | None = None
    """``(K, 3)``: the pinch point must be within `radius` meters of one of these."""
    radius: float = 0.0

    @classmethod
    def from_options(cls, approach: ArrayLike | None, tolerance_degrees: float, region: ArrayLike | None) -> Self:
        """Validate and convert the arguments of `Grasper.generate`."""
        require_range("tolerance", tolerance_degrees, 1, 180)
        direction = None
        centers = None
        radius = PART_RADIUS
        if approach is not None:
            direction = np.asarray(approach, np.float64)
            require(
                direction.shape == (3,) and 0 < np.linalg.norm(direction) < np.inf,
                "approach must be three numbers, not all 0.",
            )
            direction = direction / np.linalg.norm(direction)
        if region is not None:
            centers = np.asarray(region, np.float64)
            if centers.shape == (4,):
                radius = float(centers[3])
                centers = centers[None, :3]
            is_valid = centers.shape[1:] == (3,) and centers.size and np.isfinite(centers).all() and radius > 0
            require(is_valid, "region must be x, y, z and a positive radius, or points (K, 3).")
        return cls(direction, np.radians(tolerance_degrees), centers, radius)

    def restrict_prior(self, samples: Tensor, cloud: CanonicalCloud, generator: torch.Generator) -> Tensor:
        """Map the prior's `samples`, pose vectors ``(N, 7)``, into the region and the cone of approach directions."""
        positions = samples[:, :3]
        quaternions = samples[:, 3:]
        if self.centers is not None:
            centers = samples.new_tensor(cloud.encode_positions(self.centers))
            std = min(self.radius / (2 * LENGTH_SCALE * cloud.gripper.scale), 1)
            positions = centers[torch.randint(len(centers), (len(samples),), generator=generator)] + std * positions
        if self.direction is not None:
            approaches = roma.unitquat_to_rotmat(quaternions)[..., 2]
            target = samples.new_tensor(self.direction @ cloud.axes).expand_as(approaches)
            angles = (approaches * target).sum(-1, keepdim=True).clamp(-1, 1).acos()
            rotation_axes = torch.nn.functional.normalize(approaches.cross(target, -1), dim=-1)
            corrections = roma.rotvec_to_unitquat(rotation_axes * angles * (1 - self.tolerance / np.pi))
            quaternions = roma.quat_product(corrections, quaternions)
        return torch.cat([positions, quaternions], -1)

    def is_satisfied(self, poses: Array, gripper: Gripper) -> Array:
        """Return a mask ``(N,)`` of the `poses` ``(N, 4, 4)`` that satisfy both constraints."""
        mask = np.ones(len(poses), bool)
        if self.direction is not None:
            mask &= poses[:, :3, 2] @ self.direction >= np.cos(self.tolerance)
        if self.centers is not None:
            mask &= KDTree(self.centers).query(poses[:, :3, 3] + gripper.pinch_z * poses[:, :3, 2])[0] <= self.radius
        return mask
