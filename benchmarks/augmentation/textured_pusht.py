"""Push-T with backgrounds that are in no training set: one procedural pattern or solid color per episode."""

from dataclasses import replace

import gymnasium
import numpy as np

from deftly.envs.pusht import build_pusht_task

IMAGE_SIZE = 512


def generate_background(seed):
    """Return a ``(IMAGE_SIZE, IMAGE_SIZE, 3)`` image in any colors, including those of the block, goal and pusher."""
    rng = np.random.default_rng([seed, 7])
    angle = rng.uniform(0, np.pi)
    period = rng.uniform(30, 160)
    y, x = (np.indices((IMAGE_SIZE, IMAGE_SIZE)) - rng.uniform(0, IMAGE_SIZE, (2, 1, 1))) / period
    u = x * np.cos(angle) + y * np.sin(angle)
    v = y * np.cos(angle) - x * np.sin(angle)
    patterns = {
        "solid": 0 * u,
        "stripes": u % 1 < 0.5,
        "checkerboard": (u % 1 < 0.5) ^ (v % 1 < 0.5),
        "dots": np.hypot(u % 1 - 0.5, v % 1 - 0.5) < 0.25,
        "grid": (u % 1 < 0.12) | (v % 1 < 0.12),
        "wood": (1 + np.sin(9 * u + 2 * np.sin(2 * v))) / 2,
    }
    blend_weight = patterns[rng.choice(list(patterns))][..., None]
    first_color, second_color = rng.uniform(0, 255, (2, 3))
    return (first_color + blend_weight * (second_color - first_color)).astype(np.uint8)


class BackgroundWrapper(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        self.background = generate_background(seed)
        return self.env.reset(seed=seed, options=options)

    def render_observation(self, key, shape):
        import cv2

        image = self.env.get_wrapper_attr("render_observation")(key, (IMAGE_SIZE, IMAGE_SIZE)).copy()
        cv2.copyTo(self.background, cv2.inRange(image, (255,) * 3, (255,) * 3), image)
        return cv2.resize(image, shape[1::-1])  # The simulator downsamples its own images the same way.


def _build_env(render):
    return BackgroundWrapper(build_pusht_task().build_env(render))


def create_textured_task():
    return replace(build_pusht_task(), name="pusht-textured", build_env=_build_env)
