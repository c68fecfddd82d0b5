"""Converts rotation representations to and from xyzw quaternions, including the 6D encoding for networks.

A `representation` is xyzw, wxyz, rotvec, or three Euler axes: lowercase for extrinsic and uppercase for intrinsic
rotations, as in SciPy. Euler angles are in radians unless the axes are followed by ``-degrees``.
"""

import torch
from torch import Tensor

from deftly.constants import get_constant, select_columns
from deftly.geometry import lazy_roma as roma


def to_quaternion(values: Tensor, representation: str) -> Tensor:
    """Convert `values` ``(..., 3)`` or ``(..., 4)`` to unit xyzw quaternions ``(..., 4)``."""
    if representation in ("xyzw", "wxyz"):
        return roma.quat_normalize(values if representation == "xyzw" else select_columns(values, [1, 2, 3, 0]))
    if representation == "rotvec":
        return roma.rotvec_to_unitquat(values)
    angles = values * (torch.pi / 180) if representation.endswith("degrees") else values
    axis_rotations = [
        roma.rotvec_to_unitquat(
            select_columns(angles, [index]) * get_constant([axis == name for name in "xyz"], angles)
        )
        for index, axis in enumerate(representation[:3].lower())
    ]
    return roma.quat_composition(axis_rotations[::-1] if representation.islower() else axis_rotations)


def from_quaternion(quaternion: Tensor, representation: str) -> Tensor:
    """Invert `to_quaternion`. A rotation vector preserves the quaternion's sign, so its norm may exceed π."""
    if representation in ("xyzw", "wxyz"):
        return quaternion if representation == "xyzw" else select_columns(quaternion, [3, 0, 1, 2])
    if representation == "rotvec":
        return roma.unitquat_to_rotvec(quaternion, shortest_arc=False)
    # The outer angles come from their half sum and half difference, which stays exact at gimbal lock
    # (Bernardes and Viollet 2022). roma's version assigns through masks, which cannot be traced.
    i, j, k = (
        "xyz".index(axis)
        for axis in (representation[:3] if representation.islower() else representation[2::-1].lower())
    )
    is_proper_euler = i == k
    k = 3 - i - j
    sign = (i - j) * (j - k) * (k - i) // 2
    w, x, y = (quaternion[..., index] for index in (3, i, j))
    z = sign * quaternion[..., k]
    a, b, c, d = (w, x, y, z) if is_proper_euler else (w - y, x + z, y + w, z - x)
    middle = 2 * _atan2((c * c + d * d).sqrt(), (a * a + b * b).sqrt())
    half_sum = _atan2(b, a)
    half_difference = _atan2(d, c)
    first = half_sum - half_difference
    last = half_sum + half_difference
    angles = [first, middle, last] if is_proper_euler else [first, middle - torch.pi / 2, sign * last]
    return torch.stack(angles if representation.islower() else angles[::-1], -1) * (
        180 / torch.pi if "-" in representation else 1
    )


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """`torch.atan2` with zeros replaced by tiny values, because the ONNX export computes it from ``y / x``."""
    return torch.atan2(torch.where(y == 0, 1e-20, y), torch.where(x == 0, 1e-12, x))


def encode_rotation_6d(quaternion: Tensor) -> Tensor:
    """Return ``(..., 6)``: the rotation matrix's first two columns, a continuous encoding (Zhou et al. 2019)."""
    return roma.unitquat_to_rotmat(quaternion).mT[..., :2, :].flatten(-2)


def decode_rotation_6d(values: Tensor) -> Tensor:
    """Orthonormalize 6D encodings ``(..., 6)`` by Gram-Schmidt, and return xyzw quaternions ``(..., 4)``."""
    return roma.rotmat_to_unitquat(roma.special_gramschmidt(values.unflatten(-1, (2, 3)).mT))
