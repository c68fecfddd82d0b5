"""Converts an end effector's rotation between the data's representation and the generated one."""

import torch
from torch import Tensor, nn

from deftly.constants import select_columns
from deftly.geometry import lazy_roma as roma
from deftly.geometry.frames import wrap_angle
from deftly.geometry.rotations import decode_rotation_6d, encode_rotation_6d, from_quaternion, to_quaternion
from deftly.transforms.feature_spec import Rotation


class RotationTransform(nn.Module):
    """Encodes a rotation in 6D, or with `uses_so3` as a quaternion. A relative one is in its reference's frame."""

    typical: Tensor
    """``(4,)``. A decoded quaternion has the sign that makes its dot product with this non-negative."""
    middle: Tensor
    """The midpoint of each component's range. Euler angles are wrapped around it."""

    def __init__(self, rotation: Rotation, uses_so3: bool) -> None:
        super().__init__()
        self.columns = rotation.columns
        self.form = rotation.form
        self.reference = rotation.reference
        self.uses_so3 = uses_so3
        self.register_buffer("typical", torch.zeros(4))
        self.register_buffer("middle", torch.zeros(len(self.columns)))

    def fit(self, actions: Tensor) -> None:
        """Infer from `actions` ``(N, A)`` the robot's convention for quaternion signs and angle ranges."""
        values = actions[:, self.columns]
        quaternions = to_quaternion(values, self.form)
        axis = torch.linalg.eigh(quaternions.T @ quaternions).eigenvectors[:, -1]
        self.typical.copy_(axis if (quaternions @ axis).sum() >= 0 else -axis)
        # The data may flip signs to keep one component positive, as w is for a rotation vector of norm at most π.
        is_positive = (quaternions.amin(0) > -1e-4) & (quaternions.amax(0) > 1e-3)
        if (quaternions @ self.typical).min() < 0 and is_positive.any():
            self.typical.copy_(torch.eye(4)[is_positive.nonzero()[-1, 0]])
        self.middle.copy_((values.amin(0) + values.amax(0)) / 2)

    def _compute_reference(self, state: Tensor, quaternions: Tensor) -> Tensor:
        assert self.reference is not None
        return to_quaternion(select_columns(state, self.reference.columns), self.reference.form).expand_as(quaternions)

    def forward(self, actions: Tensor, state: Tensor) -> Tensor:
        quaternions = to_quaternion(select_columns(actions, self.columns), self.form)
        if self.reference is not None:
            inverse = roma.quat_conjugation(self._compute_reference(state, quaternions))
            quaternions = roma.quat_product(inverse, quaternions)
        return quaternions if self.uses_so3 else encode_rotation_6d(quaternions)

    def decode(self, generated: Tensor, state: Tensor) -> Tensor:
        """Invert `forward`, and return the rotation's components in the data's convention."""
        quaternions = roma.quat_normalize(generated) if self.uses_so3 else decode_rotation_6d(generated)
        if self.reference is not None:
            quaternions = roma.quat_product(self._compute_reference(state, quaternions), quaternions)
        is_flipped = (quaternions * self.typical).sum(-1, True) < 0
        values = from_quaternion(torch.where(is_flipped, -quaternions, quaternions), self.form)
        if self.form in ("xyzw", "wxyz", "rotvec"):
            return values
        units_per_radian = 180 / torch.pi if self.form.endswith("degrees") else 1
        return self.middle + units_per_radian * wrap_angle((values - self.middle) / units_per_radian)
