"""Locates each episode's frames in a LeRobot camera's video files, whose metadata may be inexact or missing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from deftly.data.feature import Feature
from deftly.data.formats import video
from deftly.data.formats.depth_video import DEPTH_PIXEL_FORMAT, DepthQuantizer
from deftly.data.formats.lerobot_metadata import Metadata, get_frame_shape, is_depth_entry
from deftly.data.formats.paths import VIDEO_SUFFIXES, get_natural_sort_key
from deftly.data.problems import DataError, Problem, create_missing_video_problem
from deftly.errors import require
from deftly.specs import Array


@dataclass(frozen=True)
class _Segment:
    """One episode's part of a video, according to the rows and the metadata."""

    episode_index: int
    path: Path | None
    start_time: float | None
    end_time: float | None
    """In seconds: the time after the last frame, or with some writers the time of the last frame."""
    frame_counts: tuple[int, ...]
    """Candidates, most reliable first: from the row count, the frame indices, the listed length and the duration."""


def _list_segments(metadata: Metadata, key: str, frame_indices: Mapping[int, Array], rate: float) -> list[_Segment]:
    """Include listed episodes that have no rows, since their frames are in the files too."""
    segments = []
    for episode_index in sorted(frame_indices.keys() | metadata.episodes.keys()):
        path, start_time, end_time = metadata.locate_video(key, episode_index)
        listed_count = int(metadata.episodes.get(episode_index, {}).get("length") or 0)
        indices = frame_indices.get(episode_index)
        counts = (listed_count, listed_count) if indices is None else (len(indices), int(indices[-1]) + 1)
        timed_count = counts[0] if start_time is None or end_time is None else round((end_time - start_time) * rate)
        segments.append(_Segment(episode_index, path, start_time, end_time, (*counts, listed_count, timed_count)))
    return segments


def _assign_files(segments: list[_Segment], files: list[Path]) -> list[_Segment]:
    """Assign `files`, in order, to the segments without a path, if every file ends exactly where an episode does."""
    unassigned = [segment for segment in segments if segment.path is None]
    if not unassigned or not files:
        return segments
    episode_ends = np.cumsum([segment.frame_counts[0] for segment in unassigned])
    file_ends = np.cumsum([len(video.read_frame_times(path)) for path in files])
    if file_ends[-1] != episode_ends[-1] or not np.isin(file_ends, episode_ends).all():
        return segments
    paths = (files[index] for index in np.searchsorted(file_ends, episode_ends))
    return [segment if segment.path else replace(segment, path=next(paths)) for segment in segments]


def _locate_by_count(segments: list[_Segment], frame_count: int) -> dict[int, range] | None:
    """Locate the episodes by their lengths, ignoring timestamps. Return None unless they sum to `frame_count`."""
    for counts in zip(*(segment.frame_counts for segment in segments), strict=True):
        if sum(counts) == frame_count and min(counts) >= 0:
            bounds = pairwise(np.cumsum([0, *counts]).tolist())
            return {segment.episode_index: range(*pair) for segment, pair in zip(segments, bounds, strict=True)}
    return None


def _locate_by_time(segments: list[_Segment], times: Array, rate: float) -> dict[int, range]:
    """Locate the episodes by their timestamps. Omit those whose timestamps are missing or contradict a neighbor's."""
    ranges = {}
    timed = [(segment, segment.start_time) for segment in segments if segment.start_time is not None]
    starts = np.searchsorted(times, np.array([start_time for _, start_time in timed]) - 0.5 / rate).tolist()
    start_set = set(starts)
    for (segment, start_time), start in zip(timed, starts, strict=True):
        if start < len(times) and times[start] > start_time + 1 / rate:
            continue
        row_count = segment.frame_counts[0]
        stop = start + row_count
        if segment.end_time is not None:
            stop = int(np.searchsorted(times, segment.end_time - 0.5 / rate))
            stop += segment.frame_counts[-1] == row_count - 1 and stop not in start_set  # an inclusive end
        ranges[segment.episode_index] = range(start, stop)
    for (first_index, first), (second_index, second) in pairwise(list(ranges.items())):
        # A small overlap is drift in one of the two. A large one is deliberate, as when episodes are windows.
        if 0 < first.stop - second.start < min(len(first), len(second)) / 2:
            ranges.pop(first_index, None)
            ranges.pop(second_index, None)
    return ranges


def _has_drift(segments: list[_Segment], rate: float) -> bool:
    """Return whether any start time differs from the total length of the episodes before it in the file."""
    starts = np.cumsum([0, *(segment.frame_counts[0] for segment in segments)])
    return any(
        segment.start_time is not None and abs(segment.start_time * rate - start) >= 0.5
        for segment, start in zip(segments, starts, strict=False)
    )


class _CameraReader:
    def __init__(self, metadata: Metadata, key: str, frame_indices: Mapping[int, Array], rate: float) -> None:
        self.metadata = metadata
        self.key = key
        self.rate = rate
        self.pixel_format = DEPTH_PIXEL_FORMAT if is_depth_entry(metadata.feature_entries[key]) else "rgb24"
        self.frame_indices = list(frame_indices.values())
        segments = _list_segments(metadata, key, frame_indices, rate)
        self.unlisted_files: list[Path] = []
        """Videos of this camera that no episode refers to. Only searched for if some episode has no video."""
        if not all(path and path.is_file() for path in {segment.path for segment in segments}):
            videos = (path for path in metadata.root.glob("videos/**/*") if path.suffix in VIDEO_SUFFIXES)
            files = {path for path in videos if key in path.relative_to(metadata.root).parts}
            files -= {segment.path for segment in segments}
            self.unlisted_files = sorted(
                (path for path in files if not path.name.startswith(".")), key=get_natural_sort_key
            )
            segments = _assign_files(segments, self.unlisted_files)
            assigned_files = {segment.path for segment in segments}
            self.unlisted_files = [path for path in self.unlisted_files if path not in assigned_files]
        self.segments = [segment for segment in segments if segment.episode_index in frame_indices]
        self.file_segments: dict[Path | None, list[_Segment]] = defaultdict(list)
        for segment in segments:
            self.file_segments[segment.path].append(segment)
        for segments_in_file in self.file_segments.values():
            if all(segment.start_time is not None for segment in segments_in_file):
                segments_in_file.sort(key=lambda segment: segment.start_time or 0)
        self.locate_frames = cache(self._locate_frames)

    def _locate_frames(self, path: Path) -> tuple[Array, dict[int, range]]:
        """Return the frame times of `path`, and the frames of each ``episode_index`` in it."""
        times = video.read_frame_times(path)
        segments = self.file_segments[path]
        return times, _locate_by_count(segments, len(times)) or _locate_by_time(segments, times, self.rate)

    def list_files(self, episode: int) -> list[Path]:
        """Return no path if the metadata is incorrect, so that the camera does not count as not downloaded."""
        path = self.segments[episode].path
        if self.unlisted_files and not (path and path.is_file()):
            return []
        return [path or self.metadata.root / "videos" / self.key / f"episode_{self.segments[episode].episode_index}"]

    def _create_location_problem(self, episode: int) -> Problem:
        path = next(iter(self.list_files(episode) or self.unlisted_files))
        message = (
            f"the metadata in {self.metadata.root / 'meta'} is missing or contradictory, and does not locate its "
            f"frames in {path.parent}. Restore it, or exclude the episode with --episodes or the camera with --obs."
        )
        return Problem("false_metadata", message, self.key, episode)

    def find_problems(self) -> Iterator[Problem]:
        drifting_files = {path for path, segments in self.file_segments.items() if _has_drift(segments, self.rate)}
        for episode, segment in enumerate(self.segments):
            files = self.list_files(episode)
            if not files:
                yield self._create_location_problem(episode)
            elif not files[0].is_file():
                yield create_missing_video_problem(files[0], self.key, episode)
            elif files[0] in drifting_files and segment.start_time is not None:
                times, ranges = self.locate_frames(files[0])
                frames = ranges.get(segment.episode_index)
                if frames is None:
                    yield self._create_location_problem(episode)
                elif frames.start < len(times) and abs(times[frames.start] - segment.start_time) * self.rate > 0.5:
                    message = (
                        f"from_timestamp is {segment.start_time:.3f} s, but the episodes' lengths give "
                        f"{times[frames.start]:.3f} s, which is used."
                    )
                    yield Problem("false_metadata", message, self.key, episode)

    def decode_episode(self, episode: int, start: int = 0) -> Iterator[Array]:
        segment = self.segments[episode]
        decode = partial(
            video.decode_frames, rows=self.frame_indices[episode], start=start, pixel_format=self.pixel_format
        )
        for path in self.list_files(episode):
            if segment.start_time is None and len(self.file_segments[path]) == 1:
                return decode(path, frame_times=self.locate_frames(path)[0] if start else None)
            times, ranges = self.locate_frames(path)
            if (frames := ranges.get(segment.episode_index)) is not None:
                return decode(path, frame_times=times[frames.start : frames.stop])
        raise DataError(self._create_location_problem(episode))


def create_video_feature(
    metadata: Metadata, key: str, frame_indices: Mapping[int, Array], rate: float, problems: list[Problem]
) -> Feature:
    """Create the feature of the camera `key`, and append to `problems`.

    Args:
        frame_indices: For each ``episode_index`` that has rows, in ascending order, their ``frame_index`` ``(T,)``.
        rate: Frames per second.
    """
    camera = _CameraReader(metadata, key, frame_indices, rate)
    problems.extend(camera.find_problems())
    files = (path for path in (*camera.file_segments, *camera.unlisted_files) if path and path.is_file())
    shape = next(filter(None, map(video.read_frame_shape, files)), None) or get_frame_shape(
        metadata.feature_entries[key]
    )
    require(
        all(isinstance(size, int) and 0 < size <= 2**14 for size in shape),
        f"{metadata.root} has no readable video of {key!r}, and meta/info.json declares the invalid shape {shape}.",
    )
    if is_depth_entry(entry := metadata.feature_entries[key]):
        depths = DepthQuantizer.from_entry(entry).list_depths()

        def decode_depth(episode: int, start: int = 0) -> Iterator[Array]:
            return (depths[codes][..., None] for codes in camera.decode_episode(episode, start))

        return Feature((*shape[:2], 1), depths.dtype, decode_depth, camera.list_files, read_from=decode_depth)
    return Feature(shape, np.dtype(np.uint8), camera.decode_episode, camera.list_files, read_from=camera.decode_episode)
