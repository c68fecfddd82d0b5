"""Predictors of an action chunk from the state alone. A policy that does not beat them has learned little else."""

import numpy as np

from deftly.specs import Array

MAX_FEATURE_DIM = 128
MAX_EXAMPLE_COUNT = 10_000
NEIGHBOR_COUNT = 8
FOLD_COUNT = 10
RIDGE_PENALTY = 1e-3
QUERY_BATCH_SIZE = 256


def compute_state_features(states: Array) -> Array:
    """Standardize `states` ``(N, D)``, and project them to at most `MAX_FEATURE_DIM` dimensions."""
    features = (states - states.mean(0)) / (states.std(0) + 1e-9)
    if features.shape[1] <= MAX_FEATURE_DIM:
        return features
    projection = np.random.default_rng(0).standard_normal((features.shape[1], MAX_FEATURE_DIM), np.float32)
    return features @ projection / np.sqrt(features.shape[1])


def predict_baselines(features: Array, targets: Array, episodes: Array, queries: Array) -> dict[str, Array]:
    """Predict ``targets[queries]`` from other episodes, by nearest neighbors and by ridge regression.

    Args:
        features: ``(N, F)``.
        targets: ``(N, T, A)``.
        episodes: ``(N,)``, with at least two different values.
        queries: Row indices ``(Q,)``.

    Returns:
        ``(Q, T, A)`` under ``state only`` and ``linear``.
    """
    neighbor_predictions, linear_predictions = np.zeros((2, len(queries), *targets.shape[1:]), np.float32)
    folds = np.unique(episodes, return_inverse=True)[1]
    query_folds = np.unique(folds[queries])
    fold_table = np.full(folds.max() + 1, -1)
    fold_table[query_folds] = np.arange(len(query_folds)) % FOLD_COUNT
    folds = fold_table[folds]
    inputs = np.column_stack([features, np.ones(len(features))])
    for fold in np.unique(folds[queries]):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(folds != fold))[:MAX_EXAMPLE_COUNT]
        gram = inputs[rows].T @ inputs[rows] + RIDGE_PENALTY * len(rows) * np.eye(inputs.shape[1])
        weights = np.linalg.solve(gram, inputs[rows].T @ targets[rows].reshape(len(rows), -1))
        indices = np.flatnonzero(folds[queries] == fold)
        linear_predictions[indices] = (inputs[queries[indices]] @ weights).reshape(-1, *targets.shape[1:])
        neighbor_count = min(NEIGHBOR_COUNT, len(rows))
        for batch in np.split(indices, range(QUERY_BATCH_SIZE, len(indices), QUERY_BATCH_SIZE)):
            distances = np.square(features[rows]).sum(1) - 2 * features[queries[batch]] @ features[rows].T
            neighbors = rows[np.argpartition(distances, neighbor_count - 1)[:, :neighbor_count]]
            neighbor_predictions[batch] = np.median(targets[neighbors], 1)
    return {"state only": neighbor_predictions, "linear": linear_predictions}
