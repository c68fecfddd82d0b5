"""Video frames match their rows even if LeRobot's timestamps are inexact."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import deftly
from deftly.errors import InputError
from recordings import assert_episodes_match, create_episodes, create_images, write_lerobot, write_video


def open_with_offsets(root, start_offsets, end_offsets, extra_frame_count=0):
    """Offsets are in frames, one for each of the three episodes that share the video."""
    write_lerobot(root, "v3.0")
    images = [episode["img"] for episode in create_episodes()]
    write_video(root / "videos/cam/000/000.mp4", np.concatenate([*images, create_images(extra_frame_count, 5)]))
    path = root / "meta/episodes/chunk-000/file-000.parquet"
    rows = pq.read_table(path).to_pylist()
    for row, start_offset, end_offset in zip(rows, start_offsets, end_offsets, strict=True):
        row["videos/cam/from_timestamp"] += start_offset / 10
        row["videos/cam/to_timestamp"] += end_offset / 10
    pq.write_table(pa.Table.from_pylist(rows), path)
    return deftly.open_dataset(root)


@pytest.mark.parametrize(
    ("start_offsets", "end_offsets", "reported_episodes"),
    [
        ((0, 1, 0), (0, 1, 0), [1]),
        ((0, -1, 0), (0, 0, 0), [1]),
        ((0, 1, 2), (1, 2, 3), [1, 2]),
        ((1, 1, 1), (1, 1, 1), [0, 1, 2]),
        ((0, 0.3, -0.3), (0.3, -0.3, 0), []),
        ((0, 0, 0), (-1, -1, -1), []),
        ((0, np.nan, 0), (0, np.nan, 0), []),
    ],
)
def test_lengths_override_inexact_timestamps(tmp_path, start_offsets, end_offsets, reported_episodes):
    data = open_with_offsets(tmp_path, start_offsets, end_offsets)
    assert_episodes_match(data, img="cam", tolerance=4)
    assert [problem.episode for problem in data.problems] == reported_episodes


@pytest.mark.parametrize("end_offset", [0, -1])
def test_timestamps_locate_episodes_in_a_longer_video(tmp_path, end_offset):
    assert_episodes_match(
        open_with_offsets(tmp_path, [0] * 3, [end_offset] * 3, extra_frame_count=5), img="cam", tolerance=4
    )


def test_drift_that_lengths_cannot_resolve_is_rejected(tmp_path):
    data = open_with_offsets(tmp_path, (0, 1, 0), (0, 1, 0), extra_frame_count=5)
    assert_episodes_match(data[:1], create_episodes()[:1], img="cam", tolerance=4)
    assert [problem.episode for problem in data.problems] == [1, 2]
    with pytest.raises(InputError, match=r"episode 1: .*contradictory"):
        data[1]["cam"]


def test_truncated_episode_does_not_read_into_the_next_episode(tmp_path):
    open_with_offsets(tmp_path, (0, -1, -1), (-1, -1, -1))
    images = np.concatenate([episode["img"] for episode in create_episodes()])
    for extra_frame_count in (0, 5):
        write_video(
            tmp_path / "videos/cam/000/000.mp4",
            np.concatenate([np.delete(images, 11, 0), create_images(extra_frame_count)]),
        )
        data = deftly.open_dataset(tmp_path)
        assert_episodes_match(data[1:], create_episodes()[1:], img="cam", tolerance=4)
        with pytest.raises(InputError, match="ends after 11 of 12"):
            data[0]["cam"]
