import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import deftly
from deftly.errors import InputError
from deftly.files import read_json
from recordings import assert_episodes_match, create_episodes, create_images, write_lerobot

# The nth child records three episodes, and sends itself SIGKILL before its nth rename. Forking avoids slow imports.
KILL_PROGRAM = """
import os, pathlib, signal, sys
import deftly.data.writer, recordings
for remaining_renames in range(1, 30):
    directory = pathlib.Path(sys.argv[1]) / str(remaining_renames)
    replace = pathlib.Path.replace
    if os.fork():
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        continue
    def replace_or_kill(*paths):
        global remaining_renames
        remaining_renames -= 1
        return replace(*paths) if remaining_renames else os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path.replace = replace_or_kill
    with deftly.DatasetWriter(directory, 10) as writer:
        for episode in recordings.create_episodes():
            writer.add_episode(episode)
            directory.with_suffix(".finished").write_text(str(writer.episodes))
    os._exit(0)
"""


def test_recording_loop_writes_lerobot_v3(tmp_path):
    actions = [deftly.ActionDim("x", "m", "position"), deftly.ActionDim("y", "m", "delta")]
    with deftly.DatasetWriter(tmp_path, 30, task="stack", actions=actions) as writer:
        buffer = np.zeros(3, np.float32)
        for index, episode in enumerate(create_episodes()):
            writer.add_frame({key: values[0] for key, values in episode.items()})
            writer.discard_episode()
            for buffer[:], action, image in zip(*episode.values(), strict=True):
                writer.add_frame({"state": buffer, "action": action, "img": image})
                with pytest.raises(InputError, match=r"action \(1,\).*action \(2,\)"):
                    writer.add_frame({"state": buffer, "action": action[:1], "img": image})
            writer.end_episode("unstack" if index == 1 else None)
        with pytest.raises(InputError, match="Another process"):
            deftly.DatasetWriter(tmp_path, 30)
    data = deftly.open_dataset(tmp_path)
    assert_episodes_match(data, state="observation.state", img="observation.images.img", tolerance=4)
    assert_episodes_match(data, state="state")
    assert (data.format, data.rate, data.problems) == ("lerobot v3.0", 30, [])
    assert (data.action_dims(), data.tasks) == (actions, ["stack", "unstack", "stack"])
    stats = json.loads((tmp_path / "meta/stats.json").read_text())["action"]
    assert stats["std"] == pytest.approx(data.read("action").std(0), rel=1e-5)
    assert not list(tmp_path.rglob("*.partial"))


def test_sigkill_at_any_file_loses_no_finished_episode_and_writing_resumes(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", KILL_PROGRAM, tmp_path], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    exit_codes = list(map(int, process.stdout.split()))
    assert exit_codes.count(-signal.SIGKILL) > 15
    assert exit_codes[-1] == 0
    for index in range(1, exit_codes.index(0) + 1):
        directory = tmp_path / str(index)
        finished_count = (
            int(progress_file.read_text()) if (progress_file := directory.with_suffix(".finished")).exists() else 0
        )
        if finished_count:
            assert_episodes_match(
                deftly.open_dataset(directory)[:finished_count],
                create_episodes()[:finished_count],
                img="img",
                tolerance=4,
            )
        with deftly.DatasetWriter(directory, 10) as writer:
            assert finished_count <= writer.episodes <= finished_count + 1
            for episode in create_episodes()[writer.episodes :]:
                writer.add_episode(episode)
        data = deftly.open_dataset(directory)
        assert_episodes_match(data, state="state", img="img", tolerance=4)
        assert not data.problems
        assert read_json(directory / "meta/stats.json") == read_json(tmp_path / "29/meta/stats.json")


def test_interrupted_episode_is_discarded_and_other_datasets_are_not_modified(tmp_path):
    with pytest.raises(KeyboardInterrupt), deftly.DatasetWriter(tmp_path / "own", 10) as writer:
        writer.add_episode(create_episodes()[0])
        writer.add_frame({key: values[0] for key, values in create_episodes()[1].items()})
        raise KeyboardInterrupt
    assert len(deftly.open_dataset(tmp_path / "own")) == 1
    with pytest.raises(InputError, match="its rate is 10"):
        deftly.DatasetWriter(tmp_path / "own", 30)
    with pytest.raises(InputError, match="did not create"):
        deftly.DatasetWriter(write_lerobot(tmp_path / "foreign", "v3.0"), 10)
    with pytest.raises(InputError, match="uint8"), deftly.DatasetWriter(tmp_path / "floats", 10) as writer:
        writer.add_frame({"img": create_images(1)[0] / 255})


def test_convert_preserves_all_features_and_resumes(tmp_path):
    rng = np.random.default_rng(0)
    extras = [
        {"img": rng.integers(0, 256, (length, 17, 19, 3), np.uint8), "obs/cloud": rng.random((length, 4, 3))}
        for length in (12, 7, 9)
    ]
    source = [episode | extra for episode, extra in zip(create_episodes(), extras, strict=True)]
    data = deftly.convert(source, tmp_path / "out", lossless=True)
    assert_episodes_match(data, source, state="state", img="img", **{"obs/cloud": "observation.cloud"})
    assert data.rate is None
    (tmp_path / "out/data/chunk-000/file-002.parquet").unlink()
    assert any("stopped after 2 of 3" in problem.message for problem in deftly.open_dataset(tmp_path / "out").problems)
    assert_episodes_match(deftly.convert(source, tmp_path / "out", lossless=True), source, img="img")
    with pytest.raises(InputError, match="another dataset"):
        deftly.convert(create_episodes(), tmp_path / "out", lossless=True)
    with pytest.raises(InputError, match="inside the dataset"):
        deftly.convert(tmp_path / "out", tmp_path / "out/copy")


def test_convert_reports_a_camera_with_missing_videos(tmp_path, capfd):
    root = write_lerobot(tmp_path / "old", "v2.1")
    (root / "videos/000/cam/0.mp4").unlink()
    assert not deftly.convert(root, tmp_path / "all").cameras
    assert "'cam' is left out" in capfd.readouterr().err
    assert_episodes_match(
        deftly.convert(root, tmp_path / "some", episodes="1:"), create_episodes()[1:], img="cam", tolerance=6
    )


def test_lerobot_reads_the_written_dataset(lerobot_python, tmp_path):
    source = [
        episode | {"cloud": np.ones((len(episode["img"]), 4, 3), "f4"), "next.reward": episode["state"][:, 0]}
        for episode in create_episodes()
    ]
    deftly.convert(source, tmp_path, rate=10, task="stack")
    program = """
import json, sys
from lerobot.datasets.lerobot_dataset import LeRobotDataset
data = LeRobotDataset("local/toy", root=sys.argv[1], video_backend="pyav")
get_color = lambda row: (255 * row["observation.images.img"].mean((1, 2))).tolist()
print(json.dumps([[row["action"].tolist(), get_color(row), row["task"]] for row in data]))
"""
    output = subprocess.check_output(
        [lerobot_python, "-c", program, tmp_path], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    actions, colors, tasks = zip(*json.loads(output), strict=True)
    assert np.array_equal(np.float32(actions), np.concatenate([episode["action"] for episode in source]))
    assert np.abs(np.concatenate([episode["img"][:, 0, 0] for episode in source]) - colors).max() < 4
    assert set(tasks) == {"stack"}
