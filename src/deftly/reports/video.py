"""Encodes video in a format that browsers can play."""

import io
from collections.abc import Sequence

import av
import numpy as np

from deftly.specs import Array


def encode_video(frames: Sequence[Array], fps: int) -> bytes:
    """Encode uint8 RGB `frames` ``(H, W, 3)`` as H.264 in an MP4 container."""
    height, width = (size // 2 * 2 for size in frames[0].shape[:2])  # 4:2:0 needs even sizes
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast", "crf": "26"})
        stream.cctx.width = width
        stream.cctx.height = height
        stream.cctx.pix_fmt = "yuv420p"
        for frame in frames:
            video_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame[:height, :width]), "rgb24")
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())
    return buffer.getvalue()
