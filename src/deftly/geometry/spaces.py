"""The state spaces of diffusion processes.

Points and tangent vectors lie along the last axis. A denoiser expresses its estimates in the chart of
the current point: ordinary coordinates in Euclidean space, and body-frame tangent vectors on SO(3).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from deftly.geometry import lazy_roma as roma

Scale = Tensor | float


class Space(ABC):
    """The operations that training and sampling need from a space."""

    point_dim: int
    tangent_dim: int
    feature_dim: int
    is_flat: bool
    """Whether points can be scaled and summed. Curved spaces support only geodesic flow matching."""

    @abstractmethod
    def apply_tangent(self, point: Tensor, tangent: Tensor) -> Tensor:
        """Return the point that is reached from `point` along `tangent` (the exponential map)."""

    @abstractmethod
    def compute_tangent(self, end: Tensor, start: Tensor) -> Tensor:
        """Return the tangent at `start` that leads to `end` (the logarithmic map)."""

    @abstractmethod
    def encode_point(self, point: Tensor) -> Tensor:
        """Return a continuous encoding ``(..., feature_dim)`` of `point`, as input for a network."""

    @abstractmethod
    def map_gaussian(self, gaussian: Tensor) -> Tensor:
        """Map standard normal samples ``(..., point_dim)`` to samples of this space's noise distribution."""

    @abstractmethod
    def get_chart_coordinates(self, point: Tensor) -> Tensor:
        """Return the coordinates ``(..., tangent_dim)`` of `point` in its own chart."""

    @abstractmethod
    def add_noise(self, clean: Tensor, noise: Tensor, alpha: Scale, sigma: Scale) -> tuple[Tensor, Tensor, Tensor]:
        """Return the point ``alpha·clean + sigma·noise``, and `clean` and `noise` in that point's chart."""


class Euclidean(Space):
    is_flat = True

    def __init__(self, dim: int) -> None:
        self.point_dim = self.tangent_dim = self.feature_dim = dim

    def apply_tangent(self, point: Tensor, tangent: Tensor) -> Tensor:
        return point + tangent

    def compute_tangent(self, end: Tensor, start: Tensor) -> Tensor:
        return end - start

    def encode_point(self, point: Tensor) -> Tensor:
        return point

    def map_gaussian(self, gaussian: Tensor) -> Tensor:
        return gaussian

    def get_chart_coordinates(self, point: Tensor) -> Tensor:
        return point

    def add_noise(self, clean: Tensor, noise: Tensor, alpha: Scale, sigma: Scale) -> tuple[Tensor, Tensor, Tensor]:
        return alpha * clean + sigma * noise, clean, noise


class SO3(Space):
    """Rotations as unit quaternions (xyzw); tangents are body-frame rotation vectors in radians."""

    point_dim = 4
    tangent_dim = 3
    feature_dim = 9
    is_flat = False

    def apply_tangent(self, point: Tensor, tangent: Tensor) -> Tensor:
        return roma.quat_normalize(roma.quat_product(point, roma.rotvec_to_unitquat(tangent)))

    def compute_tangent(self, end: Tensor, start: Tensor) -> Tensor:
        return roma.unitquat_to_rotvec(roma.quat_product(roma.quat_conjugation(start), end))

    def encode_point(self, point: Tensor) -> Tensor:
        return roma.unitquat_to_rotmat(point).flatten(-2)

    def map_gaussian(self, gaussian: Tensor) -> Tensor:
        # This is exactly uniform on SO(3), unlike the exponential of a Gaussian tangent.
        return roma.quat_normalize(gaussian)

    def get_chart_coordinates(self, point: Tensor) -> Tensor:
        return torch.zeros_like(point[..., :3])

    def add_noise(self, clean: Tensor, noise: Tensor, alpha: Scale, sigma: Scale) -> tuple[Tensor, Tensor, Tensor]:
        # A geodesic has constant body-frame velocity, so the same tangent is valid at every point on it.
        velocity = self.compute_tangent(noise, clean)
        return self.apply_tangent(clean, sigma * velocity), -sigma * velocity, alpha * velocity


class Product(Space):
    """A product of spaces, such as positions and rotations. Scale flat factors so that 1 is comparable to a radian."""

    def __init__(self, *parts: Space) -> None:
        self.parts = parts
        self.is_flat = all(part.is_flat for part in parts)
        self.point_dim = sum(part.point_dim for part in parts)
        self.tangent_dim = sum(part.tangent_dim for part in parts)
        self.feature_dim = sum(part.feature_dim for part in parts)

    def _split_point(self, point: Tensor) -> tuple[Tensor, ...]:
        return point.split([part.point_dim for part in self.parts], -1)

    def _map_parts(self, function: Callable[..., Tensor], *split_arguments: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([function(*arguments) for arguments in zip(self.parts, *split_arguments, strict=True)], -1)

    def apply_tangent(self, point: Tensor, tangent: Tensor) -> Tensor:
        tangents = tangent.split([part.tangent_dim for part in self.parts], -1)
        return self._map_parts(lambda part, x, v: part.apply_tangent(x, v), self._split_point(point), tangents)

    def compute_tangent(self, end: Tensor, start: Tensor) -> Tensor:
        return self._map_parts(
            lambda part, a, b: part.compute_tangent(a, b), self._split_point(end), self._split_point(start)
        )

    def encode_point(self, point: Tensor) -> Tensor:
        return self._map_parts(lambda part, x: part.encode_point(x), self._split_point(point))

    def map_gaussian(self, gaussian: Tensor) -> Tensor:
        return self._map_parts(lambda part, x: part.map_gaussian(x), self._split_point(gaussian))

    def get_chart_coordinates(self, point: Tensor) -> Tensor:
        return self._map_parts(lambda part, x: part.get_chart_coordinates(x), self._split_point(point))

    def add_noise(self, clean: Tensor, noise: Tensor, alpha: Scale, sigma: Scale) -> tuple[Tensor, Tensor, Tensor]:
        components = zip(self.parts, self._split_point(clean), self._split_point(noise), strict=True)
        points, cleans, noises = zip(*(part.add_noise(a, b, alpha, sigma) for part, a, b in components), strict=True)
        return torch.cat(points, -1), torch.cat(cleans, -1), torch.cat(noises, -1)
