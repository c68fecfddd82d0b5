"""Movement primitives: each chunk is a cubic B-spline."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deftly.geometry.splines import compute_basis, compute_fit_matrix
from deftly.transforms.base import OffsetTransform
from deftly.transforms.config import TransformShape
from deftly.transforms.discrete import is_discrete

if TYPE_CHECKING:
    from deftly.features.windows import DemonstrationWindows


class SplineTransform(OffsetTransform):
    """Projects each continuous dimension onto the nearest spline. Discrete ones, such as a gripper, still switch."""

    is_smooth: Tensor
    projection: Tensor

    def __init__(self, shape: TransformShape, control_points: int) -> None:
        super().__init__()
        features = shape.features
        self.action_dims = features.non_rotation_dims
        offset_dim = len(self.action_dims) if features.uses_so3 else features.generated_dim
        self.register_buffer("is_smooth", torch.ones(offset_dim, dtype=torch.bool))
        projection = compute_basis(control_points, shape.horizon) @ compute_fit_matrix(control_points, shape.horizon)
        self.register_buffer("projection", torch.tensor(projection).float(), persistent=False)

    def fit_statistics(self, dataset: "DemonstrationWindows") -> None:
        for index, dim in enumerate(self.action_dims):
            self.is_smooth[index] = not is_discrete(dataset.actions[:, dim])

    def project_offsets(self, offsets: Tensor) -> Tensor:
        return torch.where(self.is_smooth, self.projection @ offsets, offsets)
