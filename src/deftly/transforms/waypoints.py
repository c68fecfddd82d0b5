"""Automatic waypoint extraction (Shi et al. 2023): each action is replaced by the next waypoint. Needs no torch."""

import numpy as np

from deftly.specs import Array


def find_waypoints(path: Array, tolerance: float, max_interval: int) -> Array:
    """Return indices, at most `max_interval` apart, between which `path` ``(T, D)`` is linear to `tolerance`."""
    indices = [0]
    while (first := indices[-1]) < len(path) - 1:
        for last in range(min(first + max_interval, len(path) - 1), first, -1):
            line = np.linspace(path[first], path[last], last - first + 1)
            if last == first + 1 or np.abs(line - path[first : last + 1]).max() <= tolerance:
                indices.append(last)
                break
    return np.array(indices)


def replace_with_waypoints(actions: Array, ends: Array, tolerance: float, max_interval: int) -> Array:
    """Replace each position in `actions` ``(N, A)`` by the next waypoint. `tolerance` is in standard deviations."""
    std = actions.std(0) + 1e-12
    episodes = []
    for episode in np.split(actions, ends[:-1]):
        indices = find_waypoints(episode / std, tolerance, max_interval)
        episodes.append(episode[indices[np.searchsorted(indices, np.arange(len(episode)))]])
    return np.concatenate(episodes)
