"""The conditioning features of the prior. They derive from the distance field, so they cover any kind of obstacle."""

import numpy as np

from deftly.geometry import splines
from deftly.planning import kernels
from deftly.planning.refinement import Refiner
from deftly.planning.scenes import transform_points
from deftly.planning.world import World
from deftly.specs import Array

CONTROL_POINT_COUNT = 16
LINE_SAMPLE_COUNT = 12
_UNIFORM_GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 5)] * 3), -1).reshape(-1, 3)
_CENTER_WEIGHTED_GRID = _UNIFORM_GRID * np.sqrt(np.abs(_UNIFORM_GRID))


def is_reversed(world: World, start: Array, goal: Array) -> bool:
    """Return whether `start` is closer to obstacles than `goal`.

    The prior always plans towards the more constrained endpoint, which halves the distribution that it has to learn.
    """
    distances = world.compute_distances(np.array([start, goal]), 0.1)[0]
    return bool(distances[0] < distances[1])


def compute_features(world: World, start: Array, goal: Array) -> Array:
    """Return the float32 feature vector for the endpoints `start` and `goal` ``(n,)``.

    It encodes the endpoints; the distance field around the last joint at each, and in front of the arm; and the
    distances and the guidance step along the straight line.
    """
    robot = world.robot
    endpoints = np.array([start, goal])
    reach = robot.reach
    body_poses = robot.compute_body_poses(endpoints)
    shoulder = body_poses[1, 1]
    tips = body_poses[:, -1]
    tips[:, :3, 3] += 0.1 * reach * tips[:, :3, 2]
    workspace_frame = np.eye(4)
    workspace_frame[:3, 3] = (tips[1, :3, 3] + shoulder[:3, 3]) / 2
    if not world.arm.is_prismatic[0]:  # rotated about the first joint's axis, to face the goal
        axis = shoulder[:3, 2]
        forward = np.cross(np.cross(axis, tips[1, :3, 3] - shoulder[:3, 3]), axis)
        forward /= np.linalg.norm(forward) + 1e-9
        workspace_frame[:3, :3] = np.c_[forward, np.cross(axis, forward), axis]
    queries = np.r_[
        transform_points(tips[0], 0.25 * reach * _CENTER_WEIGHTED_GRID),
        transform_points(tips[1], 0.25 * reach * _CENTER_WEIGHTED_GRID),
        transform_points(workspace_frame, 0.4 * reach * _UNIFORM_GRID),
    ]
    field = kernels.compute_distance_field(world.obstacles, queries, 0.2 * reach) / (0.1 * reach) - 1
    line = splines.compute_line_control_points(start, goal, CONTROL_POINT_COUNT)[None]
    guidance_step = (Refiner(world, 0.03, 2 * CONTROL_POINT_COUNT).apply_guidance(line, 10.0) - line)[0, 1:-1]
    line_distances = np.stack(world.compute_distances(np.linspace(start, goal, LINE_SAMPLE_COUNT), 0.06))
    features = (
        4 * (endpoints - robot.lower) / (robot.upper - robot.lower + 1e-9) - 2,
        np.sin(endpoints),
        np.cos(endpoints),
        2 * (workspace_frame[:3, :3].T @ tips[:, :3]),
        0.5 * field,
        np.tanh(8 * guidance_step),
        15 * line_distances,
    )
    return np.concatenate([feature.ravel() for feature in features]).astype(np.float32)
