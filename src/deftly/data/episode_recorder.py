"""Buffers the episode that is being recorded. Rows stay in memory, and images are encoded as they are added."""

import io
import os
from collections.abc import Mapping
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from deftly.data.formats.depth_video import DEPTH_PIXEL_FORMAT, DepthQuantizer
from deftly.data.formats.lerobot_metadata import get_frame_shape, is_depth_entry
from deftly.data.statistics import Statistics, compute_statistics
from deftly.files import write_atomically
from deftly.specs import Array

KEYFRAME_INTERVAL = 10
"""In frames. It is short because LeRobot decodes from the previous keyframe for every sample."""
ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "crf": "18", "bf": "0"}),
    "hevc": ("libx265", {"preset": "veryfast", "crf": "18", "x265-params": "log-level=error:bframes=0:open-gop=0"}),
    "av1": ("libsvtav1", {"preset": "10", "crf": "20"}),
}
"""For each `video.codec` of info.json, the encoder and its options."""
_LOSSLESS_ENCODER = ("libx264rgb", ENCODERS["h264"][1] | {"crf": "0"})
_DEPTH_ENCODER = ("libx265", {"preset": "veryfast", "x265-params": f"{ENCODERS['hevc'][1]['x265-params']}:lossless=1"})


class VideoEncoder:
    def __init__(self, stack: ExitStack, path: Path, entry: Mapping[str, Any], rate: float) -> None:
        file = stack.enter_context(stack.enter_context(write_atomically(path)).open("wb"))
        self._file = file
        self._container = stack.enter_context(av.open(file, "w", format="mp4"))
        pix_fmt = entry["info"]["video.pix_fmt"]
        codec, options = _LOSSLESS_ENCODER if pix_fmt == "rgb24" else ENCODERS[entry["info"]["video.codec"]]
        self._quantizer = DepthQuantizer.from_entry(entry) if is_depth_entry(entry) else None
        codec, options = _DEPTH_ENCODER if self._quantizer else (codec, options)
        os.environ.setdefault("SVT_LOG", "1")  # SVT-AV1 otherwise prints its configuration for every file
        self._stream: av.VideoStream = self._container.add_stream(
            codec, Fraction(rate).limit_denominator(1001), {**options, "g": str(KEYFRAME_INTERVAL)}
        )  # type: ignore[assignment]
        self._stream.cctx.height, self._stream.cctx.width = get_frame_shape(entry)[:2]
        self._stream.cctx.pix_fmt = pix_fmt

    def add_frame(self, image: Array) -> None:
        pixel_format = "rgb24"
        if self._quantizer:
            image, pixel_format = self._quantizer.quantize_depth(image[..., 0]), DEPTH_PIXEL_FORMAT
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image), pixel_format)))

    def close(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()
        self._file.flush()
        os.fsync(self._file.fileno())


def choose_pixel_format(shape: tuple[int, ...], lossless: bool) -> str:
    return "rgb24" if lossless else "yuv444p" if shape[0] % 2 or shape[1] % 2 else "yuv420p"


def _encode_image(image: Array) -> bytes:
    """Encode RGB as PNG, and a depth map ``(H, W, 1)`` as TIFF, which also holds floats."""
    buffer = io.BytesIO()
    if image.shape[2] == 1:
        Image.fromarray(image[..., 0]).save(buffer, "TIFF", compression="tiff_adobe_deflate")
    else:
        Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


class _EpisodeDiscarded(Exception):
    pass


class EpisodeRecorder:
    def __init__(self, cameras: Mapping[str, tuple[Path, Mapping[str, Any]]], rate: float) -> None:
        """`cameras` maps keys to a video path and an info.json entry. Entries of dtype image become rows."""
        self._stack = ExitStack()
        self.length = 0
        self._encoders = {
            key: VideoEncoder(self._stack, path, entry, rate)
            for key, (path, entry) in cameras.items()
            if entry["dtype"] == "video"
        }
        self._pixel_samples: dict[str, list[Array]] = {key: [] for key in cameras}
        self._rows: dict[str, list[Array]] = {}

    def _add_image(self, key: str, image: Array) -> None:
        if key in self._encoders:
            self._encoders[key].add_frame(image)
        else:
            self._rows.setdefault(key, []).append(np.array([_encode_image(image)], object))
        stride = max(min(image.shape[:2]) // 16, 1)
        self._pixel_samples[key].append(image[::stride, ::stride].reshape(-1, image.shape[2]).copy())

    def add_frames(self, frames: Mapping[str, Array]) -> None:
        """Append `frames`, ``{key: (T, ...)}``."""
        for key, values in frames.items():
            if key in self._pixel_samples:
                for image in values:
                    self._add_image(key, image)
            else:
                self._rows.setdefault(key, []).append(values.copy())  # drivers reuse their buffers
        self.length += len(values)

    def finish_episode(self) -> tuple[dict[str, Array], dict[str, Statistics]]:
        """Finalize the video files. Return the other features ``(T, ...)``, and each camera's statistics."""
        with self._stack:
            for encoder in self._encoders.values():
                encoder.close()
        pixels = {key: np.concatenate(samples)[..., None, None] for key, samples in self._pixel_samples.items()}
        statistics = {
            key: compute_statistics(values / (255 if values.shape[1] == 3 else 1), self.length)
            for key, values in pixels.items()
        }
        return {key: np.concatenate(values) for key, values in self._rows.items()}, statistics

    def discard_episode(self) -> None:
        self._stack.__exit__(_EpisodeDiscarded, _EpisodeDiscarded(), None)
