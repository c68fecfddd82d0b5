"""Test datasets, written with each format's own library and layout."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EPISODE_LENGTHS = (12, 7, 9)


def create_images(length, episode=0, shape=(32, 48)):
    """Create uniform images whose colors distinguish adjacent frames, and red from blue, even after lossy encoding."""
    colors = np.stack(
        [200 - 12 * np.arange(length) % 160, np.full(length, 40 + 30 * episode % 200), np.full(length, 30)], 1
    )
    return np.broadcast_to(colors[:, None, None].astype(np.uint8), (length, *shape, 3)).copy()


def create_episodes(lengths=EPISODE_LENGTHS):
    rng = np.random.default_rng(0)
    return [
        {
            "state": rng.normal(size=(length, 3)).astype("f4"),
            "action": rng.normal(size=(length, 2)).astype("f4"),
            "img": create_images(length, index),
        }
        for index, length in enumerate(lengths)
    ]


def assert_episodes_match(data, expected=None, tolerance=0, **keys):
    """Assert that `data` matches `expected`. `keys` maps `state` and `img` to the keys of `data`."""
    expected = expected or create_episodes()
    assert data.lengths.tolist() == [len(episode["action"]) for episode in expected]
    for actual, episode in zip(data, expected, strict=True):
        for expected_key, actual_key in ({"action": "action"} | keys).items():
            assert actual[actual_key].shape == episode[expected_key].shape
            assert np.abs(actual[actual_key] - episode[expected_key].astype(float)).max() <= (
                tolerance if expected_key == "img" else 1e-6
            )


def list_problem_locations(problems):
    return [(problem.kind, problem.key, problem.episode, problem.frame) for problem in problems]


def write_video(path, frames, rate=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate, {"g": "5", "crf": "10"})
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def _create_table(episode, episode_index):
    step_indices = np.arange(len(episode["action"]))
    vectors = {"observation.state": episode["state"].tolist(), "action": episode["action"].tolist()}
    vectors = {key: pa.array(rows, pa.list_(pa.float32())) for key, rows in vectors.items()}
    return pa.table(
        vectors
        | {
            "timestamp": step_indices / 10,
            "frame_index": step_indices,
            "episode_index": 0 * step_indices + episode_index,
            "task_index": 0 * step_indices,
        }
    )


def _write_table(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_lerobot(root, version, source=None, **info_overrides):
    """Write v2, with files per episode, or v3, with one video and one table. `info_overrides` update info.json."""
    source = source or create_episodes()
    lengths = [len(episode["action"]) for episode in source]
    episode_rows = [
        {"episode_index": index, "length": length, "tasks": ["stack"]} for index, length in enumerate(lengths)
    ]
    (root / "meta").mkdir(parents=True)
    if version == "v3.0":
        path_templates = (
            "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
            "videos/{video_key}/{chunk_index:03d}/{file_index:03d}.mp4",
        )
        _write_table(pa.concat_tables(map(_create_table, source, range(99))), root / "data/chunk-000/file-000.parquet")
        write_video(root / "videos/cam/000/000.mp4", np.concatenate([episode["img"] for episode in source]))
        for row, end in zip(episode_rows, np.cumsum(lengths), strict=True):
            video_fields = {
                "chunk_index": 0,
                "file_index": 0,
                "from_timestamp": (end - row["length"]) / 10,
                "to_timestamp": end / 10,
            }
            row.update({f"videos/cam/{name}": value for name, value in video_fields.items()})
        _write_table(pa.Table.from_pylist(episode_rows), root / "meta/episodes/chunk-000/file-000.parquet")
        _write_table(pa.table({"task_index": [0], "__index_level_0__": ["stack"]}), root / "meta/tasks.parquet")
    else:
        path_templates = (
            "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
            "videos/{chunk_index:03d}/{camera}/{episode_index:d}.mp4",
        )
        for index, episode in enumerate(source):
            _write_table(
                _create_table(episode, index), root / f"data/chunk-{index // 2:03d}/episode_{index:06d}.parquet"
            )
            if lengths[index]:
                write_video(root / f"videos/{index // 2:03d}/cam/{index}.mp4", episode["img"])
        (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, episode_rows)))
        (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "stack"}\n')
    features = {
        "observation.state": {"dtype": "float32", "shape": [3], "names": {"motors": ["a", "b", "c"]}},
        "action": {"dtype": "float32", "shape": [2], "names": [["a.pos", "b.vel"]]},
        "cam": {"dtype": "video", "shape": [3, 32, 48]},
    }
    info = {
        "codebase_version": version,
        "fps": 10,
        "chunks_size": 2,
        "total_episodes": len(source),
        "total_frames": sum(lengths),
    }
    info |= {"data_path": path_templates[0], "video_path": path_templates[1], "features": features}
    (root / "meta/info.json").write_text(json.dumps(info | info_overrides))
    return root
