"""Segments an observation into a table and objects."""

import numpy as np

from deftly.errors import require
from deftly.grasping import scenes
from deftly.grasping.inputs import SceneObservation
from deftly.specs import Array


def segment_scene(observation: SceneObservation, scene: bool | None) -> tuple[scenes.Table | None, Array]:
    """Return the table or None, and each point's object label or 0. `scene` is the argument of `deftly.grasp`."""
    is_single_object = scene is False or (scene is None and observation.is_mesh)
    table = None if is_single_object else scenes.find_table(observation.points, observation.intrinsics is not None)
    require(table or not scene or observation.labels is not None, "No table was found. Label the objects with --mask.")
    return table, _compute_labels(observation, table)


def _compute_labels(observation: SceneObservation, table: scenes.Table | None) -> Array:
    points = observation.points
    if observation.labels is None:
        return scenes.find_objects(points, table) if table else np.ones(len(points), int)
    if table:
        labels = observation.labels * (table.to_local(points)[:, 2] > table.height_threshold)
    else:
        labels = observation.labels.copy()
    values = np.unique(labels[labels != 0])
    require(
        len(values) <= 2 * scenes.MAX_OBJECTS,
        f"The mask has {len(values)} distinct values. Use one value per object, in a lossless file format.",
    )
    for label in values:
        indices = np.flatnonzero(labels == label)
        labels[indices[~scenes.find_largest_cluster(points[indices])]] = 0
        if np.ptp(points[labels == label], axis=0).max() > 2 * scenes.MAX_OBJECT_SIZE:  # a wall, a floor or a robot
            labels[indices] = 0
    return labels
