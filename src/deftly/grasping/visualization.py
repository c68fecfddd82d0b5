"""Writes grasps as JSON, a PNG image and an HTML report."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps

from deftly.files import write_bytes, write_json
from deftly.grasping.scene_grasps import SceneGrasps
from deftly.reports.outputs import get_output_paths
from deftly.reports.page import Media, Section, write_page
from deftly.reports.scene import Scene

MAX_DRAWN_POINTS = 9000
DRAWN_GRASPS_PER_OBJECT = 3
BEST_GRASP_COLOR = (0.0, 0.85, 0.2)
OTHER_GRASP_COLOR = (1.0, 0.55, 0.0)


def write_grasp_files(result: SceneGrasps, output_directory: Path) -> dict[str, str]:
    """Write the three files, and return their paths by their key in the command's JSON result."""
    observation = result.sight
    points = observation.points
    labels = result.labels
    rng = np.random.default_rng(0)
    ranks = np.array([(result.objects[:index] == label).sum() for index, label in enumerate(result.objects)], int)
    grasp_indices = np.flatnonzero(ranks < (DRAWN_GRASPS_PER_OBJECT if len(set(result.objects)) > 1 else 10))[::-1]
    grasp_indices = grasp_indices[np.argsort(ranks[grasp_indices] == 0, kind="stable")]
    poses = result.grasps.poses[grasp_indices]
    outlines = result.gripper.outline() @ poses[:, None, :3, :3].swapaxes(2, 3) + poses[:, None, None, :3, 3]
    lines = outlines.reshape(-1, 2, 3)
    object_points = points[labels != 0] if labels.any() else points
    in_bounds = ((points > object_points.min(0) - 0.05) & (points < object_points.max(0) + 0.05)).all(1)
    point_indices = np.concatenate(
        [rng.permutation(np.flatnonzero(in_bounds & mask))[:MAX_DRAWN_POINTS] for mask in (labels != 0, labels == 0)]
    )
    palette = colormaps["tab10"](np.unique(labels, return_inverse=True)[1][point_indices] % 10)[:, :3]
    colors = np.where(labels[point_indices, None] != 0, palette, 0.82)
    up = result.table.axes[:, 2] if result.table else np.array([0, -1, 0] if observation.intrinsics else [0, 0, 1])
    forward = np.cross(up, [1, 0, 0] if abs(up[0]) < 0.9 else [0, 1, 0])  # keeps x pointing right
    forward = forward / np.linalg.norm(forward)
    axes = np.c_[np.cross(forward, up), forward, up]
    line_colors = np.where(ranks[grasp_indices, None] == 0, BEST_GRASP_COLOR, OTHER_GRASP_COLOR).repeat(4, 0)
    scene = Scene(points[point_indices] @ axes, colors, lines @ axes, line_colors)
    pixels = None
    if observation.intrinsics is not None:
        pixels = lines[..., :2] / lines[..., 2:].clip(min=0.01) * observation.intrinsics[:2]
        pixels += observation.intrinsics[2:]
    paths = get_output_paths("grasp", output_directory)
    result_dict = result.to_dict()
    write_json(paths["file"], result_dict)
    png = scene.render_png(observation.rgb_image, pixels)
    write_bytes(paths["picture"], png)
    legend = "Green is each object's best grasp."
    sections = [
        Section(
            "3D view", [result.grasps.reason or f"Drag to rotate, and scroll to zoom. {legend}"], scene=scene.to_json()
        ),
        Section("Image", media=[Media(png, legend)]),
        Section("Grasps", [f"The frame is {result_dict['frame']}."], table=format_grasp_table(result)),
    ]
    write_page(paths["report"], "deftly grasps", sections)
    return {name: str(path) for name, path in paths.items()}


def format_grasp_table(result: SceneGrasps) -> list[tuple[str, ...]]:
    """Return a header, then a row for each object with its best grasp, or the reason that it has none."""
    grasps = result.grasps
    rows = [("Object", "Grasps", "Best score", "Width", "Pinch point")]
    for label in dict.fromkeys(result.objects.tolist()):
        best_index = (result.objects == label).argmax()
        pose = grasps.poses[best_index]
        rows.append(
            (
                str(label),
                str((result.objects == label).sum()),
                f"{grasps.scores[best_index]:.2f}",
                f"{grasps.widths[best_index]:.3f} m",
                ", ".join(f"{value:.3f}" for value in pose[:3, 3] + result.gripper.pinch_z * pose[:3, 2]),
            )
        )
    return [*rows, *((str(label), "0", "-", "-", reason) for label, reason in result.skipped.items())]
