"""Seeded RRT-Connect (Kuffner and LaValle 2000) and path shortcutting, compiled with the continuous collision check."""

import time
from typing import NamedTuple

import numpy as np

from deftly.planning import kernels
from deftly.planning.world import World
from deftly.specs import Array

STEP_SIZE = 1.0
"""Maximum edge length: the Euclidean norm in joint space, in radians or meters."""
BATCH_SIZE = 128
"""Iterations per compiled call. The deadline and signals are handled between calls."""
NODES_PER_ITERATION = 8
"""Capacity of each tree, per iteration of `max_iterations`."""
SHORTCUT_COUNT = 12


class _EdgeCheck(NamedTuple):
    """The arguments of `kernels.is_path_clear` that are constant during a search."""

    arm: kernels.Arm
    obstacles: kernels.Obstacles
    paddings: Array
    endpoints: Array
    endpoint_clearances: Array
    clearance: float


class _Trees(NamedTuple):
    """Tree 0 is rooted at the start, and tree 1 at the goal."""

    nodes: Array
    """``(2, capacity, n)`` joint values."""
    parents: Array
    """``(2, capacity)`` node indices. A root's parent is -1."""
    sizes: Array
    """``(2,)`` node counts."""


def rrt_connect(
    world: World,
    goal: Array,
    rng: np.random.Generator,
    max_iterations: int,
    *,
    clearance: float = 0.0,
    padding: float = 0.0,
    shortcut_count: int = SHORTCUT_COUNT,
    deadline: float = np.inf,
) -> Array | None:
    """Search for a collision-free polyline from `world.start` to `goal`.

    Args:
        world: The robot, its start and the obstacles.
        goal: ``(n,)`` joint values, in radians or meters.
        rng: The only source of randomness.
        max_iterations: Maximum number of random samples.
        clearance: Distance from obstacles in meters, as in `World.is_path_clear`.
        padding: Additional distance from obstacles and between links, in meters.
        shortcut_count: Number of random shortcuts to attempt on the path.
        deadline: A `time.monotonic` value. It can abort the search, but never changes the path that is found.

    Returns:
        ``(K, n)`` waypoints, or None if `max_iterations` or `deadline` is reached first.
    """
    endpoints = np.array([world.start, goal])
    check = _EdgeCheck(
        world.arm,
        world.obstacles,
        np.array([float(padding)]),
        endpoints,
        world.compute_endpoint_clearances(endpoints, clearance),
        float(clearance),
    )
    if _is_edge_clear(check, endpoints[0], endpoints[1]):
        return endpoints
    lower = np.minimum(world.robot.lower, endpoints.min(0))
    upper = np.maximum(world.robot.upper, endpoints.max(0))
    capacity = NODES_PER_ITERATION * max(max_iterations, BATCH_SIZE)
    trees = _Trees(np.empty((2, capacity, len(goal))), np.empty((2, capacity), np.int64), np.ones(2, np.int64))
    trees.nodes[:, 0] = endpoints
    trees.parents[:, 0] = -1
    for iteration in range(0, max_iterations, BATCH_SIZE):
        if time.monotonic() > deadline:
            break
        samples = rng.uniform(lower, upper, (min(BATCH_SIZE, max_iterations - iteration), len(goal)))
        if _grow_trees(check, trees, samples):
            path = np.concatenate([_trace_branch(trees, 0)[::-1], _trace_branch(trees, 1)[1:]])
            return _shorten_path(check, path, np.sort(rng.random((shortcut_count, 2))))
    return None


@kernels.compile_kernel
def _is_edge_clear(check: _EdgeCheck, start: Array, end: Array) -> bool:
    """Test a few points first: they reject most edges faster than the continuous check, which slows near obstacles."""
    arm, obstacles, paddings, endpoints, endpoint_clearances, clearance = check
    edge = np.empty((2, len(start)))
    for fraction in (1.0, 0.5, 0.25, 0.75):
        for joint in range(len(start)):
            edge[0, joint] = edge[1, joint] = start[joint] + fraction * (end[joint] - start[joint])
        if not kernels.is_path_clear(arm, obstacles, edge, paddings, endpoints, endpoint_clearances, clearance):
            return False
    for joint in range(len(start)):
        edge[0, joint] = start[joint]
        edge[1, joint] = end[joint]
    return kernels.is_path_clear(arm, obstacles, edge, paddings, endpoints, endpoint_clearances, clearance)


@kernels.compile_kernel
def _extend_tree(check: _EdgeCheck, trees: _Trees, tree: int, target: Array, max_steps: int) -> bool:
    """Add up to `max_steps` edges from the nearest node towards `target` ``(n,)``. Return whether it was reached."""
    nodes = trees.nodes[tree]
    parent = 0
    min_squared = 1e30
    for index in range(trees.sizes[tree]):
        squared = 0.0
        for joint in range(len(target)):
            squared += (nodes[index, joint] - target[joint]) ** 2
        if squared < min_squared:
            min_squared = squared
            parent = index
    distance = np.sqrt(min_squared)
    for _ in range(min(max_steps, len(nodes) - trees.sizes[tree])):
        child = trees.sizes[tree]
        remaining_fraction = 1 - STEP_SIZE / distance if distance > STEP_SIZE else 0.0
        for joint in range(len(target)):
            nodes[child, joint] = target[joint] + remaining_fraction * (nodes[parent, joint] - target[joint])
        if not _is_edge_clear(check, nodes[parent], nodes[child]):
            return False
        trees.parents[tree, child] = parent
        trees.sizes[tree] += 1
        if distance <= STEP_SIZE:
            return True
        distance -= STEP_SIZE
        parent = child
    return False


@kernels.compile_kernel
def _grow_trees(check: _EdgeCheck, trees: _Trees, samples: Array) -> bool:
    """Run one iteration per row of `samples` ``(N, n)``. On success, the last nodes of the two trees coincide.

    The smaller tree is the one that is extended, so the samples go to the more constrained endpoint.
    """
    for index in range(len(samples)):
        tree = 1 if trees.sizes[1] < trees.sizes[0] else 0
        size = trees.sizes[tree]
        _extend_tree(check, trees, tree, samples[index], 1)
        if trees.sizes[tree] > size and _extend_tree(
            check, trees, 1 - tree, trees.nodes[tree, size], trees.nodes.shape[1]
        ):
            return True
    return False


def _trace_branch(trees: _Trees, tree: int) -> Array:
    """Return the ``(K, n)`` nodes from the tree's last node to its root."""
    indices = [trees.sizes[tree] - 1]
    while (parent := trees.parents[tree, indices[-1]]) >= 0:
        indices.append(parent)
    return trees.nodes[tree, indices]


def _remove_waypoints(check: _EdgeCheck, path: Array) -> Array:
    """Connect each retained waypoint of `path` ``(K, n)`` to the last one that it has a clear edge to."""
    indices = [0]
    while (start := indices[-1]) < len(path) - 1:
        candidates = range(len(path) - 1, start + 1, -1)
        indices.append(next((end for end in candidates if _is_edge_clear(check, path[start], path[end])), start + 1))
    return path[indices]


def _shorten_path(check: _EdgeCheck, path: Array, fractions: Array) -> Array:
    """Attempt a shortcut between each ascending pair in `fractions` ``(S, 2)`` of the length of `path` ``(K, n)``."""
    path = _remove_waypoints(check, path)
    for pair in fractions:
        lengths = np.linalg.norm(np.diff(path, axis=0), axis=1)
        cumulative_lengths = lengths.cumsum()
        positions = pair * cumulative_lengths[-1]
        edges = cumulative_lengths.searchsorted(positions)
        if edges[0] == edges[1]:
            continue
        weights = (cumulative_lengths[edges] - positions) / lengths[edges]
        points = path[edges + 1] + weights[:, None] * (path[edges] - path[edges + 1])
        if _is_edge_clear(check, points[0], points[1]):
            path = np.concatenate([path[: edges[0] + 1], points, path[edges[1] + 1 :]])
    return _remove_waypoints(check, path)
