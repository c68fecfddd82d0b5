"""Finds the observations at which a policy's samples are most clearly multimodal. Does not import torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deftly.data.windows import WindowIndex
from deftly.features.demonstrations import Demonstrations
from deftly.specs import Array
from deftly_runtime.policy import Policy

RESULT_COUNT = 3
SAMPLE_COUNT = 48
CANDIDATE_COUNT = 64
SENSOR_CANDIDATE_COUNT = 8


def sample_modes(
    policy: Policy, observations: Mapping[str, Any], demos: Demonstrations, rng: np.random.Generator
) -> list[dict[str, Any]]:
    """Sample chunks at random steps of the training data, and keep the steps with the widest gap between modes.

    Args:
        policy: From `load_for_data`.
        observations: From `load_for_data`: each input's values, indexed by step.
        demos: The training data.
        rng: Samples the steps and the noise.

    Returns:
        Up to `RESULT_COUNT` JSON records, with `episode`, `frame`, the `sampled` chunks ``(SAMPLE_COUNT, horizon, A)``
        and the `demonstrated` chunk ``(horizon, A)``.
    """
    windows = WindowIndex(demos.ends, policy.spec.n_obs, policy.spec.horizon)
    episode_starts = demos.starts
    # Modes often diverge at the start of an episode, so half of the candidates are first steps.
    count = CANDIDATE_COUNT if observations is demos.features else SENSOR_CANDIDATE_COUNT
    steps = np.union1d(rng.choice(episode_starts, count // 2), rng.choice(len(windows), count // 2))
    action_std = demos.sample.actions.std(0, dtype=np.float64) + 1e-12
    candidates = []
    for step, past, future in zip(steps, *windows.get_frame_indices(steps), strict=True):
        history = {key: np.stack([observations[key][past]] * SAMPLE_COUNT) for key in policy.spec.observations}
        chunks = policy.predict_horizon(history, rng.standard_normal(policy.spec.noise_shape(SAMPLE_COUNT)))
        episode = int(np.searchsorted(demos.ends, step, side="right"))
        record = {"episode": episode, "frame": int(step - episode_starts[episode])}
        candidates.append((_compute_mode_gap(chunks / action_std), record, chunks, demos.actions[future]))
    candidates.sort(key=lambda candidate: -candidate[0])
    return [
        record | {"sampled": chunks.tolist(), "demonstrated": demonstrated.tolist()}
        for _, record, chunks, demonstrated in candidates[:RESULT_COUNT]
    ]


def _compute_mode_gap(chunks: Array) -> float:
    """Return the widest gap along the first principal component that has an eighth of the samples on each side."""
    centered = chunks.reshape(len(chunks), -1) - chunks.mean(0).ravel()
    left_vectors, singular_values, _ = np.linalg.svd(centered, full_matrices=False)
    gaps = np.diff(np.sort(left_vectors[:, 0] * singular_values[0]))
    return float(gaps[SAMPLE_COUNT // 8 : -SAMPLE_COUNT // 8].max())
