"""The preview image: one row for each of the first source episodes and its copies."""

from itertools import islice
from pathlib import Path

import numpy as np

from deftly.augmentation.config import AugmentConfig
from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import resize_image
from deftly.data.selectors import parse_selector
from deftly.files import write_bytes

MAX_COLUMN_COUNT = 6
THUMBNAIL_HEIGHT = 144


def _read_thumbnail(dataset: Dataset, camera: str, episode: int, time_fraction: float) -> np.ndarray:
    step = int(time_fraction * dataset.lengths[episode])
    image = next(islice(dataset.iterate_images(camera, episode), step, None))
    width = THUMBNAIL_HEIGHT * 4 // 3 if image.shape[1] > len(image) else THUMBNAIL_HEIGHT
    return np.pad(resize_image(image, (THUMBNAIL_HEIGHT, width)), [(2, 2), (2, 2), (0, 0)])


def write_preview(dataset: Dataset, group_size: int, config: AugmentConfig, path: Path) -> None:
    """Write a PNG of camera images for the method repaint, and of trajectories for the other methods.

    `dataset` consists of groups of `group_size` episodes: a source episode, followed by its copies.
    """
    from deftly.reports import plots  # matplotlib is slow to import

    groups = [range(start, start + min(group_size, MAX_COLUMN_COUNT)) for start in range(0, len(dataset), group_size)]
    if config.copying.method == "repaint":
        rows = [
            np.hstack([_read_thumbnail(dataset, camera, episode, time) for time in (0, 0.7) for episode in group])
            for group in groups
            for camera in dataset.cameras
        ]
        max_width = max(row.shape[1] for row in rows)
        grid = np.vstack([np.pad(row, [(0, 0), (0, max_width - row.shape[1]), (0, 0)]) for row in rows])
        write_bytes(path, plots.encode_image(grid))
        return
    selector = parse_selector(config.motion.end_effector_key or ACTION, dataset.shapes_with_aliases)
    figure, panels = plots.create_figure(len(groups), 12, 4)
    for panel, group in zip(panels, groups, strict=True):
        for episode in group[::-1]:
            values = selector.select_values(dataset.read(selector.key, episode)).reshape(dataset.lengths[episode], -1)
            panel.plot(*values.T[-2:], color=plots.ORANGE if episode == group[0] else plots.BLUE, linewidth=1)
    write_bytes(path, plots.encode_png(figure))
