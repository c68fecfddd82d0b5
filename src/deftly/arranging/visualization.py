"""Writes an arrangement as JSON and as a top-down image."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.patches import Rectangle

from deftly.arranging.arranger import Arrangement
from deftly.files import write_bytes, write_json
from deftly.reports.outputs import get_output_paths
from deftly.reports.plots import create_figure, encode_png


def write_arrangement(result: Arrangement, output_directory: Path) -> dict[str, str]:
    """Write arrangement.json and arrangement.png, and return their paths by their keys in the command's result."""
    scene = result.scene
    figure, panels = create_figure(2, 13, 5)
    table_center = np.array(scene.table.centre)
    table_size = np.array(scene.table.size)
    move_labels = {index: f"\n{move_number}" for move_number, (index, _) in enumerate(result.moves, 1)}
    views = (
        ("Initial poses", scene.poses + np.r_[table_center, 0], dict[int, str]()),
        ("Target poses, with the order of moves", result.poses, move_labels),
    )
    for panel, (title, poses, label_suffixes) in zip(panels, views, strict=True):
        panel.add_patch(Rectangle(tuple(table_center - table_size / 2), *table_size, color="0.93"))
        for index, (item, pose, size) in enumerate(zip(scene.items, poses, scene.sizes, strict=True)):
            corner = tuple(pose[:2] - size / 2)
            color = colormaps["Set3"](index % 12)
            panel.add_patch(
                Rectangle(corner, *size, angle=np.degrees(pose[2]), rotation_point="center", fc=color, ec="0.3")
            )
            label = item.name + label_suffixes.get(index, "")
            panel.text(*pose[:2], label, ha="center", va="center", size=8, parse_math=False)
        panel.set(aspect="equal", title=title)
        panel.autoscale()
    paths = get_output_paths("arrange", output_directory)
    write_json(paths["file"], result.to_dict())
    write_bytes(paths["picture"], encode_png(figure))
    return {key: str(path) for key, path in paths.items()}
