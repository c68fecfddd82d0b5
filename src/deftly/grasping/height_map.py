"""One view of an object as a low-resolution height map, and a diffusion model of the thickness behind each pixel."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree
from torch import Tensor, nn

from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.diffusion.model import DiffusionModel
from deftly.diffusion.solver_factory import build_solver
from deftly.geometry.spaces import Euclidean
from deftly.grasping import views
from deftly.models.backbones.unet_2d import UNet2D
from deftly.specs import Array

RESOLUTION = 24
INPUT_CHANNELS = 5
MIN_EXTENT = 0.004
SIGNAL_SCALE = 0.25
DIFFUSION_CONFIG = DiffusionConfig(prediction="clean")
SAMPLING_CONFIG = SamplingConfig("euler", 6)


@dataclass(frozen=True)
class HeightMap:
    """An orthographic depth image of an object, cropped to its silhouette.

    In the local frame, z is the viewing direction, and x is the silhouette's major axis. Lengths are in meters.
    """

    axes: Array
    """``(3, 3)``: the local axes in the input frame, as columns."""
    origin: Array
    """``(2,)``: the local x and y of the image's corner."""
    extent: Array
    """``(2,)``: the image's size along x and y."""
    spacing: float
    """The distance between neighboring points in the image plane."""
    depth: Array
    """``(RESOLUTION, RESOLUTION)``: the median z of the points nearest to each pixel."""
    silhouette: Array
    """``(RESOLUTION, RESOLUTION)``: true at the object's pixels."""

    @classmethod
    def from_points(cls, points: Array, view_direction: Array) -> Self:
        """Project `points` ``(N, 3)`` along the camera's unit `view_direction`."""
        projected = points - points.mean(0)
        projected -= np.outer(projected @ view_direction, view_direction)
        major_axis = np.linalg.eigh(projected.T @ projected)[1][:, -1]
        axes = np.c_[major_axis, np.cross(view_direction, major_axis), view_direction]
        local_points = points @ axes
        xy = local_points[:, :2]
        tree = KDTree(xy)
        # On a square grid, eight neighbors lie within √2 spacings.
        spacing = max(float(np.median(tree.query(xy[:400], [9])[0])) / 1.5, 1e-4)
        extent = np.maximum(np.ptp(xy, axis=0) + spacing, MIN_EXTENT)
        origin = (xy.min(0) + xy.max(0) - extent) / 2
        pixel_centers = origin + (np.indices((RESOLUTION, RESOLUTION)).transpose(1, 2, 0) + 0.5) / RESOLUTION * extent
        distances, neighbor_indices = tree.query(pixel_centers, 3)
        depth = np.median(local_points[neighbor_indices, 2], -1)
        return cls(axes, origin, extent, spacing, depth, distances[..., 0] < spacing)

    @property
    def depth_unit(self) -> float:
        """The silhouette's width, which normalizes the model's depths and thicknesses."""
        return float(self.extent.min())

    def to_pixels(self, local_points: Array) -> Array:
        """Return the pixel coordinates ``(..., 2)`` of `local_points`, with integers at pixel centers."""
        return (local_points[..., :2] - self.origin) / self.extent * RESOLUTION - 0.5

    def to_image(self) -> Array:
        """Return the model input ``(RESOLUTION², 5)``: silhouette, depth at two scales, log width, log aspect ratio."""
        depth = (self.depth - self.depth[self.silhouette].mean()) / self.depth_unit * self.silhouette
        sizes = np.log([self.depth_unit / 0.06, self.extent[0] / self.extent[1]])[:, None, None] * np.ones_like(depth)
        channels = [2.0 * self.silhouette - 1, np.tanh(6 * depth), (2 * depth).clip(-5, 5), *sizes]
        return np.stack(channels, -1).reshape(-1, INPUT_CHANNELS)

    def compute_target(self, triangles: Array) -> Array:
        """Return the ground-truth thickness ``(RESOLUTION², 1)`` of mesh `triangles`, in the model's encoding."""
        local_triangles = triangles @ self.axes
        negated_depth = np.full((3 * RESOLUTION, 3 * RESOLUTION), 1e9)  # negated, to keep the farthest surface
        pixels = (self.to_pixels(local_triangles) + RESOLUTION).clip(0, 3 * RESOLUTION - 1)
        views.rasterise(np.dstack([pixels, -local_triangles[..., 2]]), negated_depth)
        negated_depth = negated_depth[RESOLUTION:-RESOLUTION, RESOLUTION:-RESOLUTION]
        is_empty = (negated_depth > 1e8) | ~self.silhouette
        nearest_indices = distance_transform_edt(is_empty, return_distances=False, return_indices=True)
        thickness = (-negated_depth - self.depth)[tuple(nearest_indices)] / self.depth_unit
        return (3 * np.sqrt(thickness.clip(0, 6)) - 2).reshape(-1, 1)

    def decode_thickness(self, samples: Array) -> Array:
        """Convert the model's `samples` to thickness maps ``(K, RESOLUTION, RESOLUTION)`` in meters."""
        return ((samples.reshape(-1, RESOLUTION, RESOLUTION) + 2).clip(0) / 3) ** 2 * self.depth_unit


class ThicknessModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        backbone = UNet2D(RESOLUTION, 1, INPUT_CHANNELS)
        self.diffusion = DiffusionModel(backbone, Euclidean(1), DIFFUSION_CONFIG, RESOLUTION**2, INPUT_CHANNELS)
        self.solver = build_solver(DIFFUSION_CONFIG, SAMPLING_CONFIG, self.diffusion.space)

    def compute_loss(self, batch: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        # The shape is mostly determined at high noise, so SIGNAL_SCALE lowers the signal-to-noise ratio.
        errors = self.diffusion.compute_loss(SIGNAL_SCALE * batch["thickness"], batch["images"], generator)
        return (errors / SIGNAL_SCALE**2 * (1.05 + batch["images"][..., 0])).mean()

    @torch.no_grad()
    def sample_thickness(self, image: Array, count: int, seed: int) -> Array:
        """Return encoded thickness maps ``(count, RESOLUTION², 1)`` for an `image` from `HeightMap.to_image`."""
        noise = torch.randn(count, RESOLUTION**2, 1, generator=torch.Generator().manual_seed(seed))
        denoiser = self.diffusion.build_denoiser(torch.from_numpy(image).float().expand(count, -1, -1))
        return self.solver.sample(denoiser, noise).numpy() / SIGNAL_SCALE
