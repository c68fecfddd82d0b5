"""The keys, paths and table schemas of LeRobot v3.0."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from deftly.data.dataset import ACTION
from deftly.data.episode_recorder import ENCODERS, choose_pixel_format
from deftly.data.formats.depth_video import DEPTH_PIXEL_FORMAT, DepthQuantizer
from deftly.data.formats.lerobot_metadata import get_frame_shape, is_depth_entry
from deftly.data.keys import is_auxiliary_key
from deftly.files import write_bytes
from deftly.specs import Array

FILES_PER_CHUNK = 1000
INDEX_COLUMNS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
_FILE_TEMPLATE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_TEMPLATE = f"data/{_FILE_TEMPLATE}.parquet"
EPISODES_TEMPLATE = f"meta/episodes/{_FILE_TEMPLATE}.parquet"
VIDEO_TEMPLATE = f"videos/{{video_key}}/{_FILE_TEMPLATE}.mp4"
_ENCODER_SETTINGS = {f"video.{name}" for name in ("g", "crf", "preset", "fast_decode", "extra_options")}
"""Keys of a camera's info that describe how the source was encoded. LeRobot merges datasets that differ in them."""
_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_TASKS_PANDAS_METADATA = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": dtype, "metadata": None}
        for name, pandas_type, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


def get_lerobot_key(key: str, is_camera: bool) -> str:
    """Return the key under which `key` is written. LeRobot's policies select inputs by prefix, and forbid slashes."""
    if key == "timestamp":
        return "recorded_timestamp"  # LeRobot seeks video frames by `timestamp`, which must be evenly spaced
    name = re.sub(r"[/\\]", ".", key)
    if name.startswith(("observation.", ACTION)) or is_auxiliary_key(key):
        return name
    name = re.sub(r"^obs(ervations)?(\.images)?\.", "", name)
    return (
        f"observation.images.{name}"
        if is_camera
        else f"observation.{'state' if name in ('observations', 'qpos') else name}"
    )


def create_column_entry(dtype: str, shape: tuple[int, ...] = (), names: Sequence[str] | None = None) -> dict[str, Any]:
    """Create the info.json entry of a feature."""
    return {"dtype": dtype, "shape": list(shape or (1,)), "names": names}


def create_video_entry(shape: tuple[int, ...], fps: float, lossless: bool) -> dict[str, Any]:
    """Create the info.json entry of a camera with frames of `shape` ``(H, W, 3)``."""
    stream = {"height": shape[0], "width": shape[1], "codec": "h264", "fps": fps, "channels": 3}
    stream |= {"pix_fmt": choose_pixel_format(shape, lossless), "is_depth_map": False}
    info = {f"video.{name}": value for name, value in stream.items()} | {"has_audio": False}
    return create_column_entry("video", shape, ["height", "width", "channels"]) | {"info": info}


def create_depth_entry(shape: tuple[int, ...], dtype: np.dtype, source: Mapping[str, Any] | None) -> dict[str, Any]:
    """Create the info.json entry of a depth map: lossless images, or a video if that is how `source` quantized it."""
    entry = create_column_entry("image", (*shape[:2], 1), ["height", "width", "channels"])
    info = {"is_depth_map": True, "depth_unit": "m" if dtype.kind == "f" else "mm"}
    if source is None or not is_depth_entry(source):
        return entry | {"info": info}
    info |= {name: value for name, value in (source.get("info") or {}).items() if name not in _ENCODER_SETTINGS}
    if source["dtype"] == "video":
        info |= {"video.codec": "hevc", "video.pix_fmt": DEPTH_PIXEL_FORMAT}
        info["depth_unit"] = DepthQuantizer.from_entry(source).unit
    return entry | {"dtype": source["dtype"], "info": info}


def choose_entry(default: dict[str, Any], source: Mapping[str, Any], lossless: bool) -> dict[str, Any]:
    """Return the `source` dataset's info.json entry if it describes what is written, and otherwise `default`."""
    if is_depth_entry(default) or get_frame_shape(source) != get_frame_shape(default):
        return default
    if default["dtype"] != "video" or source.get("dtype") != "video":
        dtypes = ("image",) if default["dtype"] == "video" else (default["dtype"],)
        return dict(source) if source.get("dtype") in dtypes else default
    info = source.get("info") or {}
    is_encodable = info.get("video.codec") in ENCODERS and all(
        info.get(name) == default["info"][name] for name in ("video.pix_fmt", "video.fps")
    )
    if not is_encodable or (lossless and info["video.codec"] != "h264"):
        return default
    return {**source, "info": {name: value for name, value in info.items() if name not in _ENCODER_SETTINGS}}


def write_tasks(root: Path, tasks: Sequence[str]) -> None:
    table = pa.table(
        {"task_index": range(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(_TASKS_PANDAS_METADATA)}
    )
    write_table(root / "meta/tasks.parquet", table)


def write_rows(path: Path, columns: Mapping[str, Array]) -> None:
    write_table(path, pa.table({key: _convert_to_arrow(values) for key, values in columns.items()}))


def _convert_to_arrow(values: Array) -> pa.Array:
    """Convert `values` ``(T, ...)`` as LeRobot does: a frame shape of (1,) is a scalar, and any other a nested list."""
    if values.dtype == np.dtype(object):  # encoded images
        return pa.array([{"bytes": content, "path": None} for content in values], _IMAGE_TYPE)
    array = pa.array(values.ravel())
    for size in reversed(values.shape[1:]) if values.shape[1:] != (1,) else ():
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def write_table(path: Path, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink)
    write_bytes(path, sink.getvalue().to_pybytes())
