"""Decodes video frames, and reads their shape, count and times."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

import av
import numpy as np

from deftly.specs import Array

# A playlist with a video suffix must not make the decoder open other files or URLs.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi"}
_TIME_TOLERANCE = 1e-6
"""In seconds."""


def read_frame_shape(path: Path) -> tuple[int, int, int] | None:
    """Return ``(H, W, 3)``, or None if the file cannot be opened."""
    try:
        with av.open(str(path.absolute()), container_options=_CONTAINER_OPTIONS) as container:
            return container.streams.video[0].cctx.height, container.streams.video[0].cctx.width, 3
    except (av.FFmpegError, IndexError):
        return None


def read_length_and_rate(path: Path) -> tuple[int, float]:
    """Return the frame count and the frame rate in Hz. Packets are counted, as some containers store no count."""
    with av.open(str(path.absolute()), container_options=_CONTAINER_OPTIONS) as container:
        stream = container.streams.video[0]
        frame_count = sum(packet.size > 0 and not packet.is_discard for packet in container.demux(stream))
        return frame_count, float(stream.average_rate or 30)


def read_frame_times(path: Path) -> Array:
    """Return the sorted presentation times ``(N,)`` in seconds, without decoding. A damaged file gives fewer."""
    times = []
    with (
        suppress(av.FFmpegError, IndexError),
        av.open(str(path.absolute()), container_options=_CONTAINER_OPTIONS) as container,
    ):
        for packet in container.demux(container.streams.video[0]):
            if packet.size and not packet.is_discard and packet.pts is not None:
                times.append(float(packet.pts * packet.time_base))
    return np.sort(times)


def decode_frames(
    path: Path, rows: Array, frame_times: Array | None = None, start: int = 0, pixel_format: str = "rgb24"
) -> Iterator[Array]:
    """Decode an episode's frames, by default to ``(H, W, 3)`` uint8.

    Args:
        path: The video file.
        rows: The ascending frame indices of the episode's rows. If rows were dropped but their frames kept, those
            frames are skipped.
        frame_times: The episode's part of `read_frame_times`. By default, the episode fills the file.
        start: The first row to decode.
    """
    if start:
        frame_times = read_frame_times(path) if frame_times is None else frame_times
        rows = rows[start:] if len(frame_times) > rows[-1] else np.arange(start, len(rows))
        frame_times = frame_times[rows[0] :]
        rows = rows - rows[0]
    with av.open(str(path.absolute()), container_options=_CONTAINER_OPTIONS) as container:
        stream = container.streams.video[0]
        stream.cctx.thread_count = 1  # callers decode an episode per core
        assert stream.time_base is not None
        frame_count = stream.frames if frame_times is None else len(frame_times)
        indices = set(rows.tolist()) if frame_count > rows[-1] else range(len(rows))
        frames = container.decode(stream)
        if frame_times is not None:
            if not frame_count:
                return
            container.seek(round(frame_times[0] / float(stream.time_base)), stream=stream)
            frames = _select_frames(frames, frame_times)
        for index, frame in enumerate(frames):
            if index in indices:
                yield frame.to_ndarray(format=pixel_format)


def _select_frames(frames: Iterator[av.VideoFrame], frame_times: Array) -> Iterator[av.VideoFrame]:
    frames = dropwhile(lambda frame: frame.time < frame_times[0] - _TIME_TOLERANCE, frames)
    for time, frame in zip(frame_times, frames, strict=False):
        if abs(frame.time - time) > _TIME_TOLERANCE:
            raise ValueError(f"its frame at {time:.3f} s cannot be decoded")
        yield frame
