"""RLDS, as TensorFlow Datasets stores it: TFRecord files with one ``tf.train.Example`` per episode."""

import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tfrecord import example_pb2
from tfrecord.reader import tfrecord_iterator

from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import Feature, decode_image
from deftly.data.problems import Problem
from deftly.errors import require
from deftly.files import read_json
from deftly.specs import Array

HEADER_BYTES = 12
FOOTER_BYTES = 4
MAX_SCANNED_SIZE = 64
"""Vectors up to this size are kept from the pass that finds the episodes. Others are read again on demand."""


class _Field(NamedTuple):
    name: str
    """Its key in an example."""
    kind: str
    """tensor, image or text."""
    spec: dict[str, Any]

    def read_values(self, example: Any) -> Any:
        feature = example.features.feature[self.name]
        return getattr(feature, feature.WhichOneof("kind") or "bytes_list").value

    def read_tensor(self, example: Any) -> Array:
        values = self.read_values(example)
        dtype = np.dtype(self.spec["dtype"])
        shape = list(map(int, self.spec.get("shape", {}).get("dimensions", ())))
        if (encoding := self.spec.get("encoding", "none")) == "none":
            return np.array(values).astype(dtype).reshape(-1, *shape)
        content = b"".join(map(zlib.decompress, values) if encoding == "zlib" else values)
        return np.frombuffer(content, dtype).reshape(-1, *shape)

    def iterate_images(self, example: Any, start: int) -> Iterator[Array]:
        is_float = self.spec.get("dtype") == "float32"  # stored as the four channels of a PNG
        for content in self.read_values(example)[start:]:
            yield decode_image(content, "RGBA").view(np.float32) if is_float else decode_image(content)


class _Record(NamedTuple):
    file: Path
    offset: int
    size: int
    length: int
    vectors: dict[str, Array]
    texts: list[str]


def _list_fields(node: dict[str, Any], name: str) -> Iterator[_Field]:
    if "featuresDict" in node:
        for child_name, child in node["featuresDict"]["features"].items():
            yield from _list_fields(child, f"{name}/{child_name}")
    else:
        kind = next((kind for kind in ("tensor", "image", "text") if kind in node), "other")
        yield _Field(name, "text" if node.get(kind, {}).get("dtype") == "string" else kind, node.get(kind, {}))


def _scan_record(content: bytes, fields: dict[str, _Field]) -> tuple[int, dict[str, Array], list[str]]:
    example = example_pb2.Example.FromString(content)
    vectors = {}
    for key, field in fields.items():
        dimensions = field.spec.get("shape", {}).get("dimensions", ())
        if field.kind == "tensor" and np.prod(list(map(int, dimensions))) <= MAX_SCANNED_SIZE:
            vectors[key] = field.read_tensor(example)
    length = len(next(iter(vectors.values())))
    actions = [values[-1] for key, values in vectors.items() if key.startswith(ACTION) and length]
    if actions and not any(np.nan_to_num(action).any() for action in actions):
        length -= 1  # the step after the last action, which holds a placeholder
    text_field = next((field for key, field in fields.items() if field.kind == "text" and "instruction" in key), None)
    texts = [text.decode() for text in text_field.read_values(example)[:length]] if text_field else []
    return length, vectors, texts or [""]


def _create_feature(key: str, field: _Field, records: list[_Record], read_example: Any) -> Feature:
    def read_frames(episode: int, start: int = 0) -> Any:
        record = records[episode]
        if field.kind == "image":
            images = field.iterate_images(read_example(episode), start)
            return (image for _, image in zip(range(start, record.length), images, strict=False))
        values = record.vectors[key] if key in record.vectors else field.read_tensor(read_example(episode))
        return values[start : record.length]

    frame = np.asarray(next(iter(read_frames(int(np.argmax([record.length for record in records]))))))
    return Feature(
        frame.shape, frame.dtype, read_frames, lambda episode: [records[episode].file], read_from=read_frames
    )


def read_rlds(directory: Path) -> Dataset:
    """Read every split. Each is a mask of its name."""
    steps = read_json(directory / "features.json").get("featuresDict", {}).get("features", {}).get("steps")
    require(steps, f"{directory} is a TensorFlow dataset without the feature 'steps', so it is not RLDS.")
    fields = {
        field.name.removeprefix("steps/").replace("/", "."): field
        for field in _list_fields(steps["sequence"]["feature"], "steps")
    }
    info = read_json(directory / "dataset_info.json")
    records: list[_Record] = []
    masks = {}
    problems = []
    for split in info["splits"]:
        first_index = len(records)
        for file in sorted(directory.glob(f"{info['name']}-{split['name']}.tfrecord*")):
            offset = HEADER_BYTES
            try:
                for content in tfrecord_iterator(str(file)):
                    records.append(_Record(file, offset, len(content), *_scan_record(bytes(content), fields)))
                    offset += len(content) + FOOTER_BYTES + HEADER_BYTES
            except (RuntimeError, MemoryError, OverflowError):
                problems.append(
                    Problem("unreadable", f"{file} is damaged, and its episodes after byte {offset:,} are left out.")
                )
        masks[split["name"]] = list(range(first_index, len(records)))
        if (declared := sum(map(int, split.get("shardLengths", ())))) != len(records) - first_index:
            message = f"The split {split['name']!r} lists {declared} episodes, but has {len(records) - first_index}."
            problems.append(Problem("false_metadata", message))
    require(records, f"{directory} has no episodes in TFRecord files. {' '.join(map(str, problems[:2]))}")

    @lru_cache(maxsize=4)
    def read_example(episode: int) -> Any:
        with records[episode].file.open("rb") as file:
            file.seek(records[episode].offset)
            return example_pb2.Example.FromString(file.read(records[episode].size))

    features = {}
    for key, field in fields.items():
        if field.kind in ("tensor", "image"):
            features[key] = _create_feature(key, field, records, read_example)
        elif "instruction" not in key:
            problems.append(Problem("left_out", "left out, as it is neither a tensor nor an image.", key))
    lengths = np.array([record.length for record in records])
    data = Dataset(features, lengths, "rlds", (directory,), masks=masks, problems=problems)
    return data.with_step_tasks(record.texts for record in records).without_empty_episodes()
