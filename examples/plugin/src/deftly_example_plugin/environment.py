"""A point robot must reach a beacon, on a square table with coordinates from -1 to 1 meters."""

import gymnasium
import numpy as np

MAX_DISPLACEMENT = 0.1
"""Meters per step."""
MAX_EPISODE_STEPS = 30
MARKER_RADIUS = 0.15


class BeaconEnv(gymnasium.Env):
    """The expert reads `position` and `beacon`. A policy that is given only `camera` must locate both in the image."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.action_space = gymnasium.spaces.Box(-MAX_DISPLACEMENT, MAX_DISPLACEMENT, (2,))
        point_space = gymnasium.spaces.Box(-1.0, 1.0, (2,))
        self.observation_space = gymnasium.spaces.Dict(position=point_space, beacon=point_space)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.beacon = self.np_random.uniform(0.5, 0.8) * np.array([np.cos(angle), np.sin(angle)])
        self.position = self.np_random.uniform(-0.2, 0.2, 2)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.position = np.clip(self.position + np.clip(action, -MAX_DISPLACEMENT, MAX_DISPLACEMENT), -1, 1)
        self.step_count += 1
        is_success = bool(np.linalg.norm(self.beacon - self.position) < self.tolerance)
        is_truncated = self.step_count >= MAX_EPISODE_STEPS
        return self.get_observation(), float(is_success), is_success, is_truncated, {"is_success": is_success}

    def get_observation(self) -> dict[str, np.ndarray]:
        return {"position": self.position.astype(np.float32), "beacon": self.beacon.astype(np.float32)}

    def render_observation(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return the top view as uint8 RGB of `shape` ``(H, W, 3)``, with a red beacon and a green robot."""
        pixel_positions = np.stack(np.meshgrid(np.linspace(-1, 1, shape[1]), np.linspace(1, -1, shape[0])), -1)
        image = np.zeros(shape, np.uint8)
        for channel, center in enumerate([self.beacon, self.position]):
            image[..., channel] = 255 * np.exp(-np.square((pixel_positions - center) / MARKER_RADIUS).sum(-1))
        return image

    def render(self) -> np.ndarray:
        """Return a frame for the report's videos."""
        return self.render_observation("camera", (128, 128, 3))


def compute_expert_action(observation: dict[str, np.ndarray]) -> np.ndarray:
    """Return the displacement ``(2,)`` in meters toward the beacon."""
    offset = observation["beacon"] - observation["position"]
    return offset * min(1, MAX_DISPLACEMENT / np.linalg.norm(offset))
