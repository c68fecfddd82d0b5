"""The videos beside Diffusion Policy's real-robot replay buffer: ``videos/EPISODE/CAMERA.mp4``."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from deftly.data.dataset import Dataset
from deftly.data.feature import Feature
from deftly.data.formats import video
from deftly.data.formats.paths import VIDEO_SUFFIXES, list_files
from deftly.data.problems import Problem, create_missing_video_problem
from deftly.data.timestamps import estimate_rate
from deftly.specs import Array

MAX_REPEATED_STEPS = 2
"""A video may end this many steps before its episode. Its last frame is then repeated."""


def _create_camera(data: Dataset, files: list[Path], shape: tuple[int, ...]) -> Feature:
    def decode_episode(episode: int, start: int = 0) -> Iterator[Array]:
        """A video starts with its episode, but may have a higher rate."""
        frame_count, video_rate = video.read_length_and_rate(files[episode])
        length = int(data.lengths[episode])
        if not (data.rate or frame_count == length):
            raise ValueError(f"it has {frame_count} frames for {length} steps, which have no timestamps to align them")
        rows = np.rint(np.arange(length) * video_rate / (data.rate or video_rate)).astype(int)
        if (rows >= frame_count).sum() > MAX_REPEATED_STEPS:
            raise ValueError(f"it has {frame_count} frames, but the episode needs {rows[-1] + 1}")
        rows, counts = np.unique(rows[start:].clip(max=frame_count - 1), return_counts=True)
        images = video.decode_frames(files[episode], np.r_[-1, rows], start=1)  # a start makes it seek
        for image, count in zip(images, counts, strict=False):
            yield from [image] * count

    return Feature(
        shape, np.dtype(np.uint8), decode_episode, lambda episode: [files[episode]], read_from=decode_episode
    )


def add_episode_videos(data: Dataset, directory: Path) -> Dataset:
    """Return `data` with the camera ``camera_NAME`` for each ``NAME.mp4``."""
    if "timestamp" in data.shapes:
        data = replace(data, rate=estimate_rate(np.split(data.read("timestamp").ravel(), data.ends[:-1])))
    directories = [directory / str(data.get_origin(episode).index) for episode in range(len(data))]
    names = {file.name for entry in directories if entry.is_dir() for file in list_files(entry, *VIDEO_SUFFIXES)}
    features = dict(data.features)
    problems = list(data.problems)
    for name in sorted(names):
        key = f"camera_{Path(name).stem}"
        files = [entry / name for entry in directories]
        if shape := next(filter(None, map(video.read_frame_shape, files)), None):
            features.setdefault(key, _create_camera(data, files, shape))
            problems += [
                create_missing_video_problem(file, key, index) for index, file in enumerate(files) if not file.exists()
            ]
        else:
            problems.append(Problem("unreadable", f"left out, as no {name} in {directory} can be opened.", key))
    return replace(data, features=features, problems=problems)
