"""ROS bags and MCAP files, one per episode, with their topics aligned by the time at which they were received.

Steps have the rate of the slowest camera, or without one of the slowest periodic topic. Each holds the latest message
of every topic, so no step sees the future.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from deftly.data.dataset import Dataset
from deftly.data.feature import Feature
from deftly.data.formats.ros_messages import IMAGE_TYPES, convert_image, convert_vectors
from deftly.data.problems import Problem
from deftly.errors import require
from deftly.specs import Array

IGNORED_TYPES = (
    "rcl_interfaces/",
    "rosgraph_msgs/",
    "rosbag2_interfaces/",
    "diagnostic_msgs/",
    "sensor_msgs/msg/CameraInfo",
)
UNSUPPORTED_TYPES = ("tf2_msgs/", "sensor_msgs/msg/PointCloud")
MIN_PERIODIC_RATE = 4
"""In Hz, over the whole bag. A slower topic is a series of events, such as a gripper's commands."""
MAX_GAP_STEPS = 3
NANOSECONDS = 10**9


@dataclass
class _Series:
    """One feature's messages in one bag: an image topic, or one joint or number of a topic."""

    topic: str
    times: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


@dataclass
class _Bag:
    path: Path
    images: dict[str, _Series] = field(default_factory=dict)
    image_examples: dict[str, Array] = field(default_factory=dict)
    vectors: dict[str, dict[str, _Series]] = field(default_factory=lambda: defaultdict(dict))
    duration: int = 0

    def list_periodic_series(self) -> dict[str, Array]:
        series = self.images | {key: next(iter(columns.values())) for key, columns in self.vectors.items()}
        min_count = max(MIN_PERIODIC_RATE * self.duration / NANOSECONDS, 2)
        return {key: np.array(entry.times) for key, entry in series.items() if len(entry.times) >= min_count}


def _open_bag(path: Path) -> AnyReader:
    return AnyReader([path], default_typestore=get_typestore(Stores.LATEST))


def _scan_bag(path: Path, reasons: dict[str, str]) -> _Bag:
    """Read the vectors and the images' times. For each topic that is left out, add the reason to `reasons`."""
    bag = _Bag(path)
    with _open_bag(path) as reader:
        bag.duration = reader.duration
        for connection, time, content in reader.messages():
            topic = connection.topic
            key = topic.strip("/").replace("/", ".")
            if connection.msgtype.startswith(UNSUPPORTED_TYPES):
                reasons[key] = f"the type {connection.msgtype} is not supported"
            if key in reasons or connection.msgtype.startswith(IGNORED_TYPES):
                continue
            try:
                if connection.msgtype in IMAGE_TYPES:
                    if key not in bag.images:
                        bag.image_examples[key] = convert_image(reader.deserialize(content, connection.msgtype))
                    bag.images.setdefault(key, _Series(topic)).times.append(time)
                    continue
                for suffix, (names, values) in convert_vectors(reader.deserialize(content, connection.msgtype)).items():
                    for name, value in zip(names, values.tolist(), strict=True):
                        series = bag.vectors[key + suffix].setdefault(name, _Series(topic))
                        series.times.append(time)
                        series.values.append(value)
            except (ValueError, OSError) as error:
                reasons[key] = str(error)
    return bag


def _find_latest(series: _Series, steps: Array) -> Array:
    """Return the index of the latest message at each of the times `steps`, or -1 before the first."""
    return np.searchsorted(series.times, steps, side="right") - 1


def _create_vector(key: str, bags: list[_Bag], steps: list[Array]) -> Feature:
    names = tuple(dict.fromkeys(name for bag in bags for name in bag.vectors[key]))
    episodes = []
    for bag, times in zip(bags, steps, strict=True):
        columns = (bag.vectors[key].get(name, _Series("")) for name in names)
        episodes.append(np.stack([np.r_[series.values, np.nan][_find_latest(series, times)] for series in columns], 1))
    return Feature(
        (len(names),), np.dtype(float), episodes.__getitem__, lambda episode: [bags[episode].path], names=names
    )


def _create_camera(key: str, bags: list[_Bag], steps: list[Array]) -> Feature:
    def read_images(episode: int, start: int = 0) -> Iterator[Array]:
        series = bags[episode].images[key]
        if (indices := _find_latest(series, steps[episode][start:]))[0] < 0:
            raise ValueError("its first image is later than the episode's first step")
        counts = np.bincount(indices)[np.searchsorted(series.times, series.times[indices[0]]) :]
        with _open_bag(bags[episode].path) as reader:
            connections = [connection for connection in reader.connections if connection.topic == series.topic]
            with closing(reader.messages(connections, start=series.times[indices[0]])) as messages:
                for count, (connection, _, content) in zip(counts.tolist(), messages, strict=False):
                    if count:
                        yield from [convert_image(reader.deserialize(content, connection.msgtype))] * count

    example = bags[0].image_examples[key]
    return Feature(
        example.shape, example.dtype, read_images, lambda episode: [bags[episode].path], read_from=read_images
    )


def read_bags(path: Path, files: list[Path]) -> Dataset:
    reasons: dict[str, str] = {}
    bags = [_scan_bag(file, reasons) for file in files]
    all_keys = dict.fromkeys(key for bag in bags for key in (*bag.images, *bag.vectors))
    for bag in bags:
        reasons = {
            key: f"{bag.path.name} has no such message" for key in all_keys if key not in {*bag.images, *bag.vectors}
        } | reasons
    periodic = [{key: times for key, times in bag.list_periodic_series().items() if key not in reasons} for bag in bags]
    keys = [key for key in periodic[0] if all(key in series for series in periodic)]
    require(
        keys,
        f"No topic of images or numbers has at least {MIN_PERIODIC_RATE} messages a second in every bag of {path}. "
        + " ".join(f"{key!r} is left out, as {reason}." for key, reason in list(reasons.items())[:3]),
    )
    intervals = {key: np.median(np.concatenate([np.diff(series[key]) for series in periodic])) for key in keys}
    rate = round(NANOSECONDS / max([intervals[key] for key in keys if key in bags[0].images] or intervals.values()))
    problems = [Problem("left_out", f"left out, as {reason}.", key) for key, reason in reasons.items()]
    steps = []
    for episode, series in enumerate(periodic):
        start = max(series[key][0] for key in keys)
        duration = min(series[key][-1] for key in keys) - start
        # Half a step later, so that jitter neither skips nor repeats the messages of the topic that started last.
        steps.append(
            start + ((np.arange(max(round(duration * rate / NANOSECONDS), 0)) + 0.5) * NANOSECONDS / rate).astype(int)
        )
        for key in keys:
            ages = steps[-1] - series[key][np.searchsorted(series[key], steps[-1], side="right") - 1]
            if ages.max(initial=0) > MAX_GAP_STEPS * max(NANOSECONDS / rate, intervals[key]):
                message = f"has no message for {ages.max() / NANOSECONDS:.2f} s, so the last one is repeated."
                problems.append(Problem("dropped_frames", message, key, episode, int(ages.argmax())))
    features = {
        key: (_create_camera if key in bags[0].images else _create_vector)(key, bags, steps)
        for key in all_keys
        if key not in reasons
    }
    for bag in bags:
        bag.vectors.clear()
    lengths = np.array(list(map(len, steps)))
    labels = [file.name for file in files]
    data = Dataset(features, lengths, "rosbag", (path,), rate=float(rate), labels=labels, problems=problems)
    return data.without_empty_episodes()
