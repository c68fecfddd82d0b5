"""Synthetic sensor data of a spot. The correct action is its position; ignoring the sensors gives an RMSE of 0.58."""

import numpy as np

TRAINING_OPTIONS = {
    "width": 64,
    "depth": 1,
    "batch_size": 32,
    "horizon": 2,
    "n_executed": 1,
    "sampling_steps": 2,
    "holdout": 0,
}
INTRINSICS = (40.0, 40.0, 19.5, 15.5)


def _render_mask(spot, height, width):
    rows, columns = np.meshgrid(np.linspace(-1.3, 1.3, height), np.linspace(-1.3, 1.3, width), indexing="ij")
    return np.hypot(columns - spot[0], rows - spot[1]) < 0.3


def render_image(spot, height=32, width=40):
    return np.where(_render_mask(spot, height, width)[..., None], np.uint8([230, 40, 40]), np.uint8([90, 100, 110]))


def render_depth(spot):
    return np.where(_render_mask(spot, 32, 40), 0.8, 1.0).astype(np.float32)


def render_point_cloud(spot):
    rng = np.random.default_rng(0)
    table = rng.uniform([-1.3, -1.3, 0], [1.3, 1.3, 0.01], (64, 3))
    ball = rng.normal([*spot, 0.4], 0.1, (64, 3))
    return rng.permutation(np.r_[table, ball]).astype(np.float32)


def sample_positions(count, seed):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 2)).astype(np.float32)


def generate_episodes(sensors, count=120):
    return [
        {key: np.stack([render_sensor(spot)] * 2) for key, render_sensor in sensors.items()}
        | {"action": np.stack([spot] * 2)}
        for spot in sample_positions(count, 0)
    ]


def build_history(sensors, positions):
    return {key: np.array([[render_sensor(spot)] * 2 for spot in positions]) for key, render_sensor in sensors.items()}


def compute_rmse(policy, sensors, **extra_observations):
    positions = sample_positions(40, 1)
    actions = policy.predict(
        build_history(sensors, positions) | extra_observations, np.zeros(policy.spec.noise_shape(40))
    )
    return np.sqrt(np.square(actions[:, 0] - positions).mean())
