import json
import os
import subprocess
import sys

import numpy as np
import pytest

import deftly
from deftly.cli.main import run
from deftly.data.cache import get_cache_directory
from deftly.errors import InputError
from recordings import create_episodes, write_lerobot, write_video


@pytest.fixture
def root(tmp_path):
    return write_lerobot(tmp_path / "data", "v2.1")


def test_cache_is_reused_until_a_source_file_changes(root, monkeypatch):
    paths_before = sorted(root.rglob("*"))
    data = deftly.open_dataset(root)
    assert np.array_equal(deftly.cached_frames(data, "cam"), data.read("cam"))
    with monkeypatch.context() as patch:
        patch.setattr("av.open", None)
        assert not deftly.cached_frames(data, "cam").flags.writeable
    write_video(root / "videos/000/cam/1.mp4", 255 - create_episodes()[1]["img"])
    assert np.array_equal(deftly.cached_frames(data, "cam")[12:19], data[1]["cam"])
    assert np.array_equal(deftly.cached_frames(data[2:], "cam"), data[2]["cam"])
    assert len(deftly.list_cache()) == 1
    assert sorted(root.rglob("*")) == paths_before


def test_window_loader_returns_resized_frames_and_padded_actions(root):
    batch = deftly.WindowLoader(deftly.open_dataset(root), ["cam", "observation.state"], 2, 3, (8, 12)).take([12, 18])
    second_episode = create_episodes()[1]
    assert batch["cam"].shape == (2, 2, 8, 12, 3)
    assert np.abs(batch["cam"] - second_episode["img"][[[0, 0], [5, 6]], :8, :12].astype(int)).max() <= 4
    assert np.array_equal(batch["action"], second_episode["action"][[[0, 1, 2], [6, 6, 6]]])


def test_truncated_episode_is_not_cached(root):
    write_video(root / "videos/001/cam/2.mp4", create_episodes()[2]["img"][:3])
    with pytest.raises(InputError, match="episode 2, frame 3"):
        deftly.cached_frames(deftly.open_dataset(root), "cam")
    assert [entry.shape[0] for entry in deftly.list_cache()] == [12 + 7]  # only the two intact episodes
    assert not list(get_cache_directory().rglob("*.partial"))


def test_concurrent_processes_build_one_entry(root, capfd):
    command = [sys.executable, "-m", "deftly", "cache", root, "--size", "16", "24"]
    processes = [
        subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, env=os.environ) for _ in range(2)
    ]
    assert sum(b"Caching" in process.communicate()[1] for process in processes) == 1
    assert [process.returncode for process in processes] == [0, 0]
    assert run(["cache", "--json"]) == 0
    assert [entry["shape"] for entry in json.loads(capfd.readouterr().out)["entries"]] == [[28, 16, 24, 3]]
    assert run(["cache", "--clear", "--json"]) == 0
    assert json.loads(capfd.readouterr().out) == {"entries": [], "removed": 1}
    assert not list(get_cache_directory().rglob("*.frames"))


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("user content")
    return [directory / name for name in names]


USER_FILES = (
    "graphs/thesis/figure.pdf",
    "graphs/model.onnx",
    "graphs/0123456789abcdef-final.onnx",
    "graphs/0123456789abcdef.onnx.bak",
    "graphs/saved/0123456789abcdef.onnx",
    "frames/take.lock",
    "frames/take-1.npy",
    "frames/take-1.json",
    "frames/.take-2.png",
)


def test_clear_deletes_only_files_that_deftly_wrote(root):
    deftly.cached_frames(deftly.open_dataset(root), "cam")
    (entry,) = deftly.list_cache()
    user_paths = write_files(get_cache_directory(), [*USER_FILES, entry.file.replace(".json", "-copy.frames")])
    write_files(
        get_cache_directory(),
        [
            "graphs/0123456789abcdef.onnx",
            "graphs/0123456789abcdef-blends-int8.onnx",
            "graphs/.0123456789abcdef-int8.onnx.01234567.partial",
            "frames/.0123456789abcdef-0123456789abcdef.npy.01234567.partial",
        ],
    )
    assert deftly.clear_cache() == [entry]
    assert [path.read_text() for path in user_paths] == ["user content"] * len(user_paths)
    remaining = {path for path in get_cache_directory().rglob("*") if path.is_file()} - set(user_paths)
    assert {path.suffix for path in remaining} <= {".lock"}


def test_graph_eviction_keeps_user_files(reach_run, monkeypatch):
    user_paths = write_files(get_cache_directory(), USER_FILES)
    (evicted,) = write_files(get_cache_directory(), ["graphs/0123456789abcdef.onnx"])
    monkeypatch.setattr("deftly.inference.graphs.MAX_CACHE_BYTES", 1)
    deftly.load(reach_run, sampling_steps=1).act({"state": np.zeros(4)})
    assert not evicted.exists()
    assert all(path.exists() for path in user_paths)


def test_cache_options_require_a_dataset(capfd):
    assert run(["cache", "--size", "16", "24"]) == 2
    assert "require DATA" in capfd.readouterr().err
