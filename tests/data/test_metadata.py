"""Instructions, the robot type and action declarations survive selection, mixing, conversion and augmentation."""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import deftly
from deftly import ActionDim
from deftly.cli.main import run
from deftly.data.dataset import Dataset
from deftly.errors import InputError
from deftly.features import streams
from deftly.specs import ModalitySpec
from deftly.transforms.sensor_spec import SensorSpec
from recordings import assert_episodes_match, create_episodes, write_lerobot, write_video

STEP_TASKS = [["open"] * 4 + ["pick"] * 6 + ["open"] * 2, ["pick"] * 7, ["open"] * 8 + ["close"]]
ACTIONS = [ActionDim("x", "m", "position"), ActionDim("screw", "rad/s", "velocity")]


@pytest.fixture
def source(tmp_path):
    with deftly.DatasetWriter(tmp_path / "source", 10, actions=ACTIONS, robot_type="arm") as writer:
        for episode, tasks in zip(create_episodes(), STEP_TASKS, strict=True):
            writer.add_episode(episode, tasks)
    return deftly.open_dataset(tmp_path / "source")


def read_step_tasks(data):
    return [data.read_tasks(episode) for episode in range(len(data))]


def test_metadata_survives_selection_mixing_and_conversion(source, tmp_path):
    assert (source.tasks, source.list_tasks()) == (["open", "pick", "open"], ["open", "pick", "close"])
    assert [(problem.kind, problem.episode, problem.frame) for problem in source.problems] == [
        ("task_change", 0, 4),
        ("task_change", 2, 8),
    ]
    mixture = deftly.open_dataset([source[1:], source.select([2, 0])])
    for data in (mixture, deftly.convert(mixture, tmp_path / "out")):
        assert read_step_tasks(data) == [STEP_TASKS[index] for index in (1, 2, 2, 0)]
        assert (data.robot_type, data.action_dims()) == ("arm", ACTIONS)
    assert deftly.open_dataset([source, replace(source, robot_type="other")]).robot_type is None


def test_metadata_survives_augmentation(source, tmp_path):
    data = deftly.augment(source, tmp_path / "out", recipe="hindsight", copies=2)
    assert (data.robot_type, data.action_dims()) == ("arm", ACTIONS)
    step_tasks = [task for tasks in STEP_TASKS for task in tasks]
    task_by_action = dict(zip(source.read("action")[:, 0], step_tasks, strict=True))
    assert read_step_tasks(data) == [[task_by_action[value] for value in episode["action"][:, 0]] for episode in data]


def test_training_reads_per_step_instructions(source, monkeypatch):
    embeddings = {"open": np.zeros(1), "pick": np.ones(1), "close": np.full(1, 2.0)}
    monkeypatch.setattr(streams, "build_text_encoder", lambda sensors: embeddings.__getitem__)
    sensor = SensorSpec("task", "task", (1,), ModalitySpec("text"), "text", preprocessed_shape=(1,))
    values = streams.open_streams(source, [sensor])["task"][np.arange(source.frames)]
    assert values.ravel().tolist() == [0] * 4 + [1] * 6 + [0] * 2 + [1] * 7 + [0] * 8 + [2]


def create_dataset(actions, **dataset_fields):
    return Dataset.from_episodes([{"action": np.ones((3, 2))}], actions=actions, **dataset_fields)


def test_mixing_combines_partial_declarations_and_masks():
    parts = [
        create_dataset(None, masks={"train": [0], "extra": [0]}),
        create_dataset([ActionDim("x", "m"), ActionDim("screw", kind="velocity")], masks={"train": []}),
        create_dataset(
            [ActionDim("action[0]", kind="position"), ActionDim("action[1]", "rad/s")], masks={"train": [0]}
        ),
    ]
    data = deftly.open_dataset(parts)
    assert (data.action_dims(), data.masks) == (ACTIONS, {"train": [0, 2]})


@pytest.mark.parametrize(
    ("robot_type", "expected"), [("arm", "position"), ("similar_arm", "position"), ("base", "unknown")]
)
def test_mixing_does_not_transfer_kinds_between_robot_types(monkeypatch, robot_type, expected):
    def find_kinds(names, robot_type):
        return ["position" if robot_type in ("arm", "similar_arm") else "unknown"] * len(names)

    monkeypatch.setattr("deftly.data.dataset.find_action_kinds", find_kinds)
    data = deftly.open_dataset([create_dataset(None, robot_type=name) for name in ("arm", robot_type)])
    assert [dim.kind for dim in data.action_dims()] == [expected] * 2


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (ACTIONS[::-1], r"names are \('x', 'screw'\).*\('screw', 'x'\)"),
        ([ActionDim("x", "mm"), ACTIONS[1]], "unit of the action 'x' is 'm'.*'mm'"),
        ([ActionDim("x", kind="delta"), ACTIONS[1]], "kind of the action 'x' is 'position'.*'delta'"),
    ],
)
def test_conflicting_actions_are_neither_mixed_nor_appended(source, actions, message):
    with pytest.raises(InputError, match=message):
        deftly.open_dataset([create_dataset(ACTIONS), create_dataset(actions)])
    with pytest.raises(InputError, match=message):
        deftly.DatasetWriter(source.paths[0], 10, actions=actions)


def test_writer_rejects_contradictory_arguments(source, tmp_path):
    with pytest.raises(InputError, match="robot_type is 'arm', not 'other'"):
        deftly.DatasetWriter(source.paths[0], 10, robot_type="other")
    with deftly.DatasetWriter(source.paths[0], 10) as writer:
        with pytest.raises(InputError, match="2 instructions for 12 steps"):
            writer.add_episode(create_episodes()[0], ["open", "pick"])
        writer.end_episode("open")
    data = deftly.open_dataset(source.paths[0])
    assert (len(data), data.robot_type, data.action_dims()) == (4, "arm", ACTIONS)
    with (
        pytest.raises(InputError, match="'action' has 2 dimensions"),
        deftly.DatasetWriter(tmp_path / "out", 10, actions=ACTIONS[:1]) as writer,
    ):
        writer.add_episode(create_episodes()[0])


def test_convert_keeps_units_and_rejects_an_output_with_another_task(tmp_path):
    (tmp_path / "a.csv").write_text("state_x (mm),action_screwdriver_vel (rpm)\n1,2\n3,4\n")
    data = deftly.convert(tmp_path / "a.csv", tmp_path / "out", task="drive")
    assert data.feature("state").units == ("mm",)
    assert [(dim.name, dim.unit) for dim in data.action_dims()] == [("screwdriver_vel", "rpm")]
    with pytest.raises(InputError, match=r"tasks \['drive'\], not \['loosen'\]"):
        deftly.convert(tmp_path / "a.csv", tmp_path / "out", task="loosen")


def test_failed_commands_leave_no_output(tmp_path):
    root = write_lerobot(tmp_path / "data", "v2.1")
    write_video(root / "videos/000/cam/1.mp4", create_episodes()[1]["img"][:4])
    assert run(["convert", str(root), "--out", str(tmp_path / "out")]) == 2
    assert run(["inspect", str(root), "--out", str(tmp_path / "report.html")]) == 0
    (tmp_path / "notes.html").write_text("user content")
    for name in ("report.html", "notes.html"):
        assert run(["inspect", str(tmp_path / "missing"), "--out", str(tmp_path / name)]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "notes.html"]


RECORD_PROGRAM = """
import sys
import numpy as np
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
camera = {"shape": (64, 96, 3), "names": ["height", "width", "channels"]}
features = {
    "action": {"dtype": "float32", "shape": (2,), "names": {"motors": ["x", "y"]}},
    "observation.state": {"dtype": "float32", "shape": (2,), "names": None},
    "intervention": {"dtype": "bool", "shape": (1,), "names": None},
    "observation.images.top": camera | {"dtype": "video"},
    "observation.images.wrist": camera | {"dtype": "image"},
}
for codec in sys.argv[2:]:
    data = LeRobotDataset.create(
        "local/a", 30, features, root=f"{sys.argv[1]}/{codec}", robot_type="arm", rgb_encoder=RGBEncoderConfig(codec)
    )
    for episode in range(2):
        for step in range(12):
            image = np.full((64, 96, 3), 20 + 10 * step + 100 * episode, np.uint8)
            frame = dict.fromkeys(["action", "observation.state"], np.float32([episode, step]))
            frame |= dict.fromkeys(["observation.images.top", "observation.images.wrist"], image)
            data.add_frame(frame | {"intervention": np.array([False]), "task": "open" if step < 4 else "pick"})
        data.save_episode()
    data.finalize()
"""
MERGE_PROGRAM = """
import json, sys
from lerobot.datasets.dataset_tools import merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
rows = []
for codec in sys.argv[2:]:
    root = f"{sys.argv[1]}/{codec}"
    parts = [LeRobotDataset("local/a", root + suffix) for suffix in ("", "-converted")]
    merge_datasets(parts, "local/b", root + "-merged")
    for row in LeRobotDataset("local/b", root + "-merged", video_backend="pyav"):
        intensities = [255 * row[f"observation.images.{name}"].mean().item() for name in ("top", "wrist")]
        rows.append([row["task"], intensities])
print(json.dumps(rows))
"""


@pytest.mark.slow
def test_lerobot_merges_a_converted_dataset_with_its_source(lerobot_python, tmp_path):
    codecs = ["libsvtav1", "h264"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    subprocess.run([lerobot_python, "-c", RECORD_PROGRAM, tmp_path, *codecs], env=environment, check=True)
    for codec in codecs:
        deftly.convert(tmp_path / codec, tmp_path / f"{codec}-converted")
    output = subprocess.check_output([lerobot_python, "-c", MERGE_PROGRAM, tmp_path, *codecs], env=environment)
    tasks, intensities = zip(*json.loads(output.splitlines()[-1]), strict=True)
    assert list(tasks) == (["open"] * 4 + ["pick"] * 8) * 8
    expected = np.tile(np.r_[20:140:10, 120:240:10], 4)
    assert np.abs(np.array(intensities) - expected[:, None]).max() < 4
    for index, codec in enumerate(codecs):
        merged = deftly.open_dataset(tmp_path / f"{codec}-merged")
        actual = merged.read("observation.images.top").mean((1, 2, 3))
        assert np.abs(actual - expected[48 * index :][:48]).max() < 4


@pytest.mark.parametrize(("dtype", "codec"), [("video", "av1"), ("video", "hevc"), ("image", None)])
def test_convert_keeps_lerobot_camera_declarations(tmp_path, dtype, codec):
    root = write_lerobot(tmp_path / "data", "v3.0")
    data = deftly.open_dataset(root)
    entry = {"dtype": dtype, "shape": [3, 32, 48], "names": ["channel", "height", "width"]}
    entry |= {"info": {"video.codec": codec, "video.pix_fmt": "yuv420p", "video.fps": 10}} if codec else {}
    camera = data.feature("cam")
    camera = replace(camera, declaration=camera.declaration._replace(entry=entry))
    converted = deftly.convert(replace(data, features={**data.features, "cam": camera}), tmp_path / "out")
    assert_episodes_match(converted, img="cam", tolerance=8)
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["features"]["cam"] == entry
