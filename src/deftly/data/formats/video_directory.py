"""A directory with one video per episode. Its only feature is the camera `video`."""

from pathlib import Path

import numpy as np

from deftly.data.dataset import Dataset
from deftly.data.feature import Feature
from deftly.data.formats import video
from deftly.data.formats.paths import VIDEO_SUFFIXES, list_files
from deftly.errors import require

CAMERA_KEY = "video"


def read_video_directory(directory: Path) -> Dataset:
    files = list_files(directory, *VIDEO_SUFFIXES)
    shapes = [video.read_frame_shape(path) for path in files]
    for path, shape in zip(files, shapes, strict=True):
        require(shape, f"{path} is not a video that can be opened.")
        require(shape == shapes[0], f"{path} has frames of shape {shape}, but {files[0].name} has {shapes[0]}.")
    lengths, rates = np.array([video.read_length_and_rate(path) for path in files]).T
    require(
        np.ptp(rates) < 0.05 * rates[0], f"The videos in {directory} have from {min(rates):g} to {max(rates):g} fps."
    )
    camera = Feature(
        shapes[0] or (),
        np.dtype(np.uint8),
        lambda episode: video.decode_frames(files[episode], np.arange(lengths[episode])),
        lambda episode: [files[episode]],
    )
    rate = float(np.median(rates))
    labels = [path.name for path in files]
    data = Dataset({CAMERA_KEY: camera}, lengths.astype(int), "videos", (directory,), rate=rate, labels=labels)
    return data.without_empty_episodes()
