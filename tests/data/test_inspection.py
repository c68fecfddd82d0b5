"""Each injected fault is reported with its location, and valid data has no problems."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import deftly
from browser import render_page_text
from deftly.cli.main import run
from deftly.errors import InputError
from recordings import create_images, list_problem_locations, write_lerobot, write_video
from toys import TINY_OPTIONS


def create_valid_episodes():
    step_indices = np.arange(120)[:, None]
    result = []
    for index in range(4):
        state = np.float32(np.sin(step_indices / [9, 13, 17] + index))
        action = np.c_[0.9 * np.roll(state[:, 0], -2), step_indices > 60].astype("f4")
        action[-2:, 0] = action[-3, 0]
        result.append({"state": state, "action": action, "img": create_images(120, index)})
    return result


def test_valid_data_has_no_problems(tmp_path):
    result = deftly.inspect(write_lerobot(tmp_path, "v3.0", create_valid_episodes()), report=False)
    assert (result.episodes, result.frames, result.rate, result.problems) == (4, 480, 10, ())
    assert result.features["cam"].shape == (32, 48, 3)


def test_faults_are_reported_with_episode_and_frame(tmp_path, capfd):
    source = create_valid_episodes()
    source[0]["state"][17, 2] = np.nan
    source[0]["img"][40:50] = 0
    source[1]["state"][70:71, 1] += 3
    for key in ("state", "action"):
        source[2][key][10:55] = source[2][key][10]
    source[3]["action"] = source[3]["state"][:, :2].copy()
    root = write_lerobot(tmp_path / "<b>data", "v2.1", source, total_episodes=9)
    write_video(root / "videos/000/cam/1.mp4", source[1]["img"][:100])
    (root / "videos/001/cam/2.mp4").unlink()
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "<script>x</script>\x1b[2J"}))
    paths_before = sorted(root.rglob("*"))

    assert run(["inspect", str(root), "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    locations = {
        (problem["kind"], problem["key"], problem["episode"], problem["frame"]) for problem in result["problems"]
    }
    assert locations >= {
        ("non_finite", "observation.state", 0, 17),
        ("black_video", "cam", 0, 40),
        ("jump", "observation.state", 1, 70),
        ("truncated_video", "cam", 1, 100),
        ("idle", None, 2, 10),
        ("missing_video", "cam", 2, None),
        ("action_copies_state", "action", 3, 0),
        ("false_metadata", None, None, None),
    }
    page = Path(result["report"]).read_text()
    assert page.count("data:image/png") >= 6
    assert "<script" not in page
    assert "<b>" not in page
    assert run(["inspect", str(root), "--no-report"]) == 0
    printed = capfd.readouterr().out
    assert "episode 0, frame 17" in printed
    assert "\x1b" not in printed
    assert sorted(root.rglob("*")) == paths_before
    with pytest.raises(InputError, match="inside the dataset"):
        deftly.inspect(root, out=root / "report.html")
    assert "<script>x</script>" in render_page_text(deftly.inspect(root, out=tmp_path / "inspection.html").report)


def test_dropped_frames_and_constant_dimensions_are_reported_but_angle_wraps_are_not():
    step_indices = np.delete(np.arange(200), [50, 51])
    state = np.c_[step_indices / 10 % (2 * np.pi), np.ones(198)]
    result = deftly.inspect(
        [{"state": state, "action": np.sin(step_indices / 20), "timestamp": step_indices / 30}], report=False
    )
    assert list_problem_locations(result.problems) == [
        ("constant_dimension", "state", None, None),
        ("dropped_frames", "timestamp", 0, 50),
    ]


def test_train_warns_of_jumps_and_rejects_non_finite_or_constant_actions(tmp_path, capfd, quickly):
    source = create_valid_episodes()
    source[1]["action"][5] = np.nan
    source[3]["state"][70, 1] += 3
    root = write_lerobot(tmp_path / "data", "v2.1", source)
    shutil.rmtree(root / "videos")
    with pytest.raises(InputError, match="episode 1, frame 5"):
        deftly.train(root, tmp_path / "run", episodes="1:")
    deftly.train(root, tmp_path / "run", episodes="0,2:4", **TINY_OPTIONS | {"steps": 2})
    assert "Warning, jump: 'observation.state', episode 3, frame 70" in capfd.readouterr().err
    with pytest.raises(InputError, match="nothing to learn"):
        deftly.train(
            [episode | {"action": 0 * episode["action"]} for episode in create_valid_episodes()], tmp_path / "other"
        )
