"""Renders RGB images, masks, depth maps and point clouds from a MuJoCo simulator."""

import atexit
import os
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from deftly.errors import DeftlyError
from deftly.geometry.cameras import Intrinsics, farthest_points
from deftly.specs import Array

POINT_CLOUD_RESOLUTION = (256, 256)
"""The height and width of the depth map that a point cloud is sampled from."""

_renderers: dict[tuple[str, int, int], Any] = {}


class NoRendererError(DeftlyError):
    """The simulator cannot render on this machine."""


def get_rendering_variables() -> dict[str, str]:
    """Return the environment variables for a worker that renders. MuJoCo reads them once, on import."""
    is_headless = sys.platform == "linux" and not os.environ.get("DISPLAY")
    return {"MUJOCO_GL": os.environ.get("MUJOCO_GL", "egl" if is_headless else "glfw"), "LP_NUM_THREADS": "1"}


class MujocoCameras:
    """The fixed cameras of a MuJoCo model.

    Instances with the same `scene_name` share a renderer, which takes almost a second to create. If `hidden_group` is
    set, that geom group and all sites are hidden.
    """

    def __init__(self, scene_name: str, model: Any, data: Any, hidden_group: int | None = None) -> None:
        self.scene_name = scene_name
        self.model = model
        self.data = data
        self.hidden_group = hidden_group

    def _render_buffer(self, camera: str, height: int, width: int, mode: str) -> Array:
        import mujoco

        if (renderer := _renderers.get(key := (self.scene_name, height, width))) is None:
            # On a CPU, shadows, reflections and multisampling take 15 times as long as the rest of rendering.
            self.model.vis.quality.offsamples = 0
            self.model.vis.global_.offheight = height
            self.model.vis.global_.offwidth = width
            try:
                renderer = _renderers[key] = mujoco.Renderer(self.model, height, width)
            except Exception as error:  # each OpenGL backend raises different exception types
                raise NoRendererError(
                    f"MuJoCo cannot create a renderer ({error}). Install EGL (Debian: libegl1), or set MUJOCO_GL."
                ) from None
            atexit.register(renderer.close)  # its destructor would run after the OpenGL library is unloaded
            renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
            renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        view = mujoco.MjvCamera()
        view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        view.fixedcamid = self.model.camera(camera).id
        options = mujoco.MjvOption()
        if self.hidden_group is not None:
            options.geomgroup[self.hidden_group] = 0
            options.sitegroup[:] = 0
        # Uses this instance's model and not the shared renderer's, because each reset moves bodies and goals in it.
        all_categories = mujoco.mjtCatBit.mjCAT_ALL.value
        mujoco.mjv_updateScene(self.model, self.data, options, None, view, all_categories, renderer.scene)
        renderer.disable_depth_rendering()
        renderer.disable_segmentation_rendering()
        if mode != "rgb":
            getattr(renderer, f"enable_{mode}_rendering")()
        return renderer.render()

    def render_image(self, camera: str, height: int, width: int) -> Array:
        """Return an RGB image ``(H, W, 3)`` of uint8."""
        return self._render_buffer(camera, height, width, "rgb")

    def render_mask(self, camera: str, height: int, width: int, background_bodies: Collection[str]) -> Array:
        """Return a mask ``(H, W)`` that is True where a pixel shows any object outside `background_bodies`."""
        import mujoco

        object_ids, object_types = self._render_buffer(camera, height, width, "segmentation").transpose(2, 0, 1)
        background_geoms = [
            geom for geom, body in enumerate(self.model.geom_bodyid) if self.model.body(body).name in background_bodies
        ]
        is_background = (object_types == mujoco.mjtObj.mjOBJ_GEOM.value) & np.isin(object_ids, background_geoms)
        return (object_ids >= 0) & ~is_background

    def render_depth(self, camera: str, height: int, width: int) -> Array:
        """Return a depth map ``(H, W)`` of float32, in meters along the optical axis, with 0 where nothing is hit."""
        depth = self._render_buffer(camera, height, width, "depth")
        return np.where(depth < 0.99 * self.model.vis.map.zfar * self.model.stat.extent, depth, 0)

    def render_point_cloud(
        self, camera: str, point_count: int, channel_count: int, bounds: tuple[tuple[float, ...], ...]
    ) -> Array:
        """Return ``(point_count, channel_count)`` points within the box `bounds`, by farthest point sampling.

        The channels are x, y and z in meters in the world frame, followed by RGB in [0, 1] if `channel_count` is 6.
        """
        resolution = POINT_CLOUD_RESOLUTION
        rays = Intrinsics.centred(*resolution, self.model.camera(camera).fovy[0]).compute_rays(*resolution)
        pose = self.data.camera(camera)
        camera_points = rays * self.render_depth(camera, *resolution)[..., None]
        points = (camera_points * [1, -1, -1]) @ pose.xmat.reshape(3, 3).T + pose.xpos  # MuJoCo's cameras face -z
        is_inside = ((points > bounds[0]) & (points < bounds[1])).all(-1)
        if channel_count == 6:
            points = np.concatenate([points, self.render_image(camera, *resolution) / 255], -1)
        points = points[is_inside].astype(np.float32)
        if not len(points):
            return np.zeros((point_count, channel_count), np.float32)
        return points[farthest_points(points[:, :3], point_count)]
