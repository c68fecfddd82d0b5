"""Generates ranked grasps for each object in a point cloud, a mesh or a depth image."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from deftly.errors import require
from deftly.files import StrPath
from deftly.grasping.clouds import compute_voxels
from deftly.grasping.grasper import MIN_POINTS, Grasper, Grasps
from deftly.grasping.gripper import Gripper
from deftly.grasping.inputs import SceneObservation, Source, load_observation
from deftly.grasping.scenes import Table
from deftly.grasping.segmentation import segment_scene
from deftly.specs import Array

TABLETOP_TOLERANCE = 100.0
"""The default maximum angle in degrees between the approach direction and a table's downward normal."""
BOUNDARY_MARGIN = 0.008
"""Unlabeled points within this many meters of an object are treated as its boundary noise, not as obstacles."""
GRIPPER_FRAME = "ACRONYM's: the gripper approaches along its +z and closes along its x"


@dataclass(frozen=True)
class SceneGrasps:
    """The grasps on all objects of a scene, in meters in the input frame."""

    grasps: Grasps
    """Ordered by descending score."""
    objects: Array
    """``(len(grasps),)``: each grasp's object label, which is its mask value, or an index from 1."""
    skipped: dict[int, str]
    """The reason for each object without a grasp, by label."""
    sight: SceneObservation
    """The loaded input."""
    labels: Array
    """The object label of each input point, or 0 for the background."""
    table: Table | None
    gripper: Gripper

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of grasps.json."""
        camera_frame = "the camera's: x to the right, y down, z ahead"
        return {
            "version": 1,
            "frame": camera_frame if self.sight.intrinsics else "that of the input's coordinates",
            "gripper_frame": f"{GRIPPER_FRAME}; its fingertips are at z = {self.gripper.tip}",
            "units": "metres",
            "poses": self.grasps.poses.tolist(),
            "widths": self.grasps.widths.tolist(),
            "scores": self.grasps.scores.tolist(),
            "objects": self.objects.tolist(),
            "skipped": {str(label): reason for label, reason in self.skipped.items()},
            "reason": self.grasps.reason,
        }


def grasp(
    source: Source,
    *,
    intrinsics: Any = None,
    mask: Source | None = None,
    rgb_image: Source | None = None,
    units: Literal["m", "cm", "mm"] | None = None,
    depth_scale: float | None = None,
    scene: bool | None = None,
    count: int = 10,
    approach: ArrayLike | None = None,
    tolerance: float = 30.0,
    region: ArrayLike | None = None,
    target: str | None = None,
    part: str | None = None,
    model: StrPath | Grasper | None = None,
    seed: int = 0,
) -> SceneGrasps:
    """Segment a scene, and generate collision-free grasps on each object.

    Args:
        source: A point cloud ``(N, 3)`` or a depth image ``(H, W)``, as an array or a path; or the path of a mesh.
        intrinsics: Required for a depth image: (fx, fy, cx, cy) in pixels, a 3×3 matrix, or a camera file.
        mask: An image ``(H, W)`` with 0 for the background, and one value or color for each object.
        rgb_image: The uint8 color image ``(H, W, 3)``, registered to the depth image.
        units: The unit of `source`. By default meters, or millimeters for an integer depth image.
        depth_scale: Meters per depth value. By default the camera file's.
        scene: True requires a table or a mask, and False skips table detection. None detects one, except in a mesh.
        count: The maximum number of grasps per object.
        approach: The required approach direction ``(3,)`` in the input frame.
        tolerance: The maximum angle to `approach`, in degrees.
        region: The allowed pinch points, in meters: a sphere (x, y, z, radius), or points ``(K, 3)``.
        target: A text description of the object to grasp. Requires `rgb_image`.
        part: A text description of the part of `target` to grasp.
        model: A grasper, or its run directory. By default the pretrained one for the Panda hand.
        seed: Seeds the sampling noise.

    Returns:
        The grasps in meters, in the input frame, which is the camera frame for a depth image. If there are none,
        ``grasps.reason`` states why.

    Raises:
        InputError: The input is unreadable or invalid, or the arguments conflict.
    """
    require(rgb_image is not None or target is part is None, "--target and --part require --rgb-image.")
    require(target is not None or part is None, "--part requires --target, which names the object.")
    require(part is None or region is None, "Pass --part or --region, not both.")
    observation = load_observation(source, intrinsics, mask, rgb_image, units, depth_scale=depth_scale)
    grasper = model if isinstance(model, Grasper) else Grasper.load(model) if model else Grasper.pretrained()
    table, labels = segment_scene(observation, scene)
    object_labels = np.unique(labels[labels != 0]).tolist()
    reason = "No object was found."
    if target is not None and object_labels:
        object_labels, region, reason = _resolve_target(observation, labels, object_labels, target, part, region)
    if table is not None and approach is None:
        approach = -table.axes[:, 2]
        tolerance = TABLETOP_TOLERANCE
    grasps_by_label: dict[int, Grasps] = {}
    for label in object_labels:
        points = observation.points[labels == label]
        if len(points) < MIN_POINTS and (table or mask is not None):
            grasps_by_label[label] = Grasps(reason=f"The object has only {len(points)} points.")
        else:
            obstacles = _collect_obstacles(observation.points, labels, label, table)
            grasps_by_label[label] = grasper.generate(
                points, count, obstacles=obstacles, approach=approach, tolerance=tolerance, region=region, seed=seed
            )
    skipped = {label: grasps.reason for label, grasps in grasps_by_label.items() if grasps.reason}
    poses, scores, widths = (
        np.concatenate([getattr(grasps, name) for grasps in (Grasps(), *grasps_by_label.values())])
        for name in ("poses", "scores", "widths")
    )
    order = np.argsort(-scores, kind="stable")
    reason = " ".join(dict.fromkeys(skipped.values())) or reason
    merged = Grasps(poses[order], scores[order], widths[order], None if len(poses) else reason)
    objects = np.repeat(np.array(object_labels, int), [len(grasps) for grasps in grasps_by_label.values()])[order]
    return SceneGrasps(merged, objects, skipped, observation, labels, table, grasper.gripper)


def _resolve_target(
    observation: SceneObservation, labels: Array, candidates: list[int], target: str, part: str | None, region: Any
) -> tuple[list[int], Any, str]:
    """Return the label that matches `target` in a list, the grasp region, and the reason if the list is empty."""
    from deftly.grasping.language_grounding import select_object, select_part

    assert observation.valid_pixels is not None
    assert observation.rgb_image is not None
    masks = np.zeros((len(candidates), *observation.valid_pixels.shape), bool)
    masks[:, observation.valid_pixels] = labels == np.array(candidates)[:, None]
    if (index := select_object(observation.rgb_image, list(masks), target)) is None:
        return [], None, f"No object in the RGB image matches {target!r}."
    if part is None:
        return [candidates[index]], region, ""
    if (part_mask := select_part(observation.rgb_image, masks[index], f"{part} of {target}")) is None:
        return [], None, f"Segmentation found no separate part of {target!r}."
    return [candidates[index]], observation.points[part_mask[observation.valid_pixels]], ""


def _collect_obstacles(points: Array, labels: Array, label: int, table: Table | None) -> Array:
    """Return the other points near object `label`. Observed table points are replaced by the fitted surface."""
    object_points = points[labels == label]
    in_bounds = ((points > object_points.min(0) - 0.4) & (points < object_points.max(0) + 0.4)).all(1)
    is_obstacle = (labels != label) & in_bounds
    if table is not None:
        is_obstacle[is_obstacle] = np.abs(table.to_local(points[is_obstacle])[:, 2]) > 1.3 * table.height_threshold
    is_unlabeled = is_obstacle & (labels == 0)
    tree = KDTree(compute_voxels(object_points, 0.003)[0])
    distances = tree.query(points[is_unlabeled], distance_upper_bound=BOUNDARY_MARGIN)[0]
    is_obstacle[is_unlabeled] = distances > BOUNDARY_MARGIN
    obstacles = points[is_obstacle]
    return obstacles if table is None else np.r_[obstacles, table.sample_surface(object_points.mean(0))]
