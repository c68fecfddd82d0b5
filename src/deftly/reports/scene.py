"""3D points, lines and spheres, for the report's interactive viewer and for static images."""

import json
from dataclasses import dataclass, field

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex

from deftly.reports.plots import create_figure, encode_png
from deftly.specs import Array


@dataclass(frozen=True)
class Scene:
    """Geometry in any length unit, with z up. Colors are RGB in [0, 1]. Later lines are drawn over earlier ones."""

    points: Array
    """``(N, 3)``."""
    point_colors: Array
    lines: Array
    """``(M, 2, 3)``."""
    line_colors: Array
    sphere_centers: Array = field(default_factory=lambda: np.zeros((1, 0, 3)))
    """``(frame_count, S, 3)``: an animation, which the viewer plays in `duration` seconds."""
    sphere_radii: Array = field(default_factory=lambda: np.zeros(0))
    duration: float = 1.0

    def to_json(self) -> str:
        """Serialize the scene for viewer.js, centered and scaled to about [-1, 1]."""
        vertices = np.r_[self.points, self.lines.reshape(-1, 3), self.sphere_centers.reshape(-1, 3)]
        center = (vertices.min(0) + vertices.max(0)) / 2
        scale = np.ptp(vertices, axis=0).max() / 2 or 1

        def normalize_positions(positions: Array) -> list[object]:
            return ((positions - center) / scale).round(4).tolist()

        return json.dumps(
            {
                "points": normalize_positions(self.points),
                "pointColors": list(map(to_hex, self.point_colors)),
                "lines": normalize_positions(self.lines),
                "lineColors": list(map(to_hex, self.line_colors)),
                "sphereCenters": normalize_positions(self.sphere_centers),
                "sphereRadii": (self.sphere_radii / scale).round(4).tolist(),
                "duration": float(self.duration),
            }
        )

    def render_png(self, rgb_image: Array | None = None, projected_lines: Array | None = None) -> bytes:
        """Render the points and lines as a PNG, in a top view and a side view.

        Args:
            rgb_image: A camera image ``(H, W, 3)``. With `projected_lines`, it replaces the side view.
            projected_lines: ``(M, 2, 2)``: the lines in the pixel coordinates of `rgb_image`.
        """
        figure, axes = create_figure(2, 13, 5.2)
        views = {"From above": np.eye(3), "From the side": np.array([[1, 0, 0], [0, 0.34, 0.94], [0, -0.94, 0.34]])}
        if rgb_image is not None and projected_lines is not None:
            axes[0].imshow(rgb_image)
            axes[0].add_collection(
                LineCollection(list(projected_lines), colors=self.line_colors, linewidths=2), autolim=False
            )
            del views["From the side"]
        for axis, (title, rotation) in zip(axes[-len(views) :], views.items(), strict=True):
            view_points = self.points @ rotation.T
            depth_order = view_points[:, 2].argsort()
            axis.scatter(*view_points[depth_order, :2].T, c=self.point_colors[depth_order], s=4, linewidths=0)
            axis.add_collection(
                LineCollection(list((self.lines @ rotation.T)[..., :2]), colors=self.line_colors, linewidths=2)
            )
            axis.set(aspect="equal", title=title)
            axis.autoscale()
        return encode_png(figure)
