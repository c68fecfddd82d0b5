"""RLDS, ROS bags, UMI, depth, and layouts whose rows need aligning."""

import fnmatch
import io
import json
import os
import shutil
import subprocess

import av
import h5py
import huggingface_hub
import imagecodecs.numcodecs
import numpy as np
import pytest
import zarr
from PIL import Image
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore

import deftly
from deftly.data.feature import Declaration
from deftly.errors import InputError
from toys import TINY_OPTIONS

TYPES = get_typestore(Stores.LATEST)


def create_message(name, *values):
    return TYPES.types[name.replace("/", "/msg/")](*values)


def write_bag(path, storage, gap=(0, 0)):
    """Every value is its time in seconds: joints at 100 Hz from 0 s, a BGR camera at 10 Hz from 0.3 s, a gripper."""
    header = create_message("std_msgs/Header", create_message("builtin_interfaces/Time", 0, 0), "")
    messages = []
    for index in range(200):
        time, order = index / 100, slice(None, None, 1 if index % 2 == 0 else -1)
        joints = (["a", "b"][order], np.array([time, -time])[order].copy(), np.zeros(0), np.zeros(0))
        messages.append(("/joint_states", time, create_message("sensor_msgs/JointState", header, *joints)))
    for time in np.arange(3, 20) / 10:
        pixels = np.zeros((16, 17, 3), np.uint8) + np.uint8([round(100 * time), 0, 255])  # one column is padding
        image = create_message("sensor_msgs/Image", header, 16, 16, "bgr8", 0, 51, pixels.ravel())
        messages += [("/front/image_raw", time, image)] * (not gap[0] < time < gap[1])
    messages += [("/gripper", time, create_message("std_msgs/Float64", time)) for time in (0.1, 1.0)]
    with rosbag2.Writer(path, version=9, storage_plugin=storage) as writer:
        types = {topic: message.__msgtype__ for topic, _, message in messages}
        connections = {topic: writer.add_connection(topic, name, typestore=TYPES) for topic, name in types.items()}
        for topic, time, message in sorted(messages, key=lambda entry: entry[1]):
            writer.write(connections[topic], 10**18 + round(time * 1e9), TYPES.serialize_cdr(message, types[topic]))


@pytest.mark.parametrize("storage", list(rosbag2.StoragePlugin))
def test_bag_steps_hold_the_latest_message_of_each_topic(tmp_path, storage):
    write_bag(tmp_path / "episode_0", storage)
    write_bag(tmp_path / "episode_1", storage, gap=(0.95, 1.45))
    data = deftly.open_dataset(tmp_path)
    times = 0.35 + np.arange(16) / 10
    assert (data.rate, data.feature("joint_states").names) == (10, ("a", "b"))
    np.testing.assert_allclose(data[0]["joint_states"], np.c_[times, -times], atol=0.011)
    np.testing.assert_array_equal(data[0]["gripper"][:, 0], np.where(times < 1, 0.1, 1.0))
    np.testing.assert_array_equal(
        data[0]["front.image_raw"][:, 0, -1], [[255, 0, value] for value in range(30, 190, 10)]
    )
    np.testing.assert_array_equal(list(data.stream("front.image_raw", 1, 8)), data[1]["front.image_raw"][8:])
    assert [(problem.kind, problem.episode) for problem in data.problems] == [("dropped_frames", 1)]
    (file,) = (tmp_path / "episode_0").glob("episode*")
    assert deftly.open_dataset(file).frames == 16


def test_rlds_is_read_without_its_placeholder_step(tmp_path):
    from tfrecord import TFRecordWriter

    def encode_png(value):
        Image.fromarray(np.full((16, 16, 3), value, np.uint8)).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    vector = {"tensor": {"shape": {"dimensions": ["2"]}, "dtype": "float32", "encoding": "none"}}
    observation = {"featuresDict": {"features": {"state": vector, "image": {"image": {"dtype": "uint8"}}}}}
    step = {
        "featuresDict": {
            "features": {"action": vector, "observation": observation, "language_instruction": {"text": {}}}
        }
    }
    (directory := tmp_path / "1.0.0").mkdir()
    (directory / "features.json").write_text(
        json.dumps({"featuresDict": {"features": {"steps": {"sequence": {"feature": step}}}}})
    )
    (directory / "dataset_info.json").write_text(
        json.dumps({"name": "toy", "splits": [{"name": "train", "shardLengths": ["2"]}]})
    )
    writer = TFRecordWriter(str(directory / "toy-train.tfrecord-00000-of-00001"))
    for last_action in (0.0, 7.0):
        writer.write(
            {
                "steps/action": ([1.0, 2, 3, 4, last_action, 0], "float"),
                "steps/observation/state": (np.arange(6.0).tolist(), "float"),
                "steps/observation/image": (list(map(encode_png, (10, 20, 30))), "byte"),
                "steps/language_instruction": ([b"push"] * 3, "byte"),
            }
        )
    writer.close()
    data = deftly.open_dataset(tmp_path)
    assert (data.lengths.tolist(), list(data.tasks), data.masks) == ([2, 3], ["push"] * 2, {"train": [0, 1]})
    assert data[1]["action"].tolist() == [[1, 2], [3, 4], [7, 0]]
    assert data.read("observation.image")[:, 0, 0, 0].tolist() == [10, 20, 10, 20, 30]


@pytest.mark.realdata
def test_bridge_opens(demos_directory):
    data = deftly.open_dataset(demos_directory / "rlds_bridge")
    assert {name: len(episodes) for name, episodes in data.masks.items()} == {"train": 25, "val": 25}
    assert data[3]["observation.image_0"].shape == (data.lengths[3], 64, 64, 3)
    assert set(np.unique(data.read("action")[:, 6].round())) == {0, 1}


def create_replay_buffer(path, arrays):
    root = zarr.open_group(path, mode="w", zarr_format=2)
    for key, values in arrays.items():
        root.create_array(f"data/{key}", data=values)
    root.create_array("meta/episode_ends", data=np.array([4, 10]))
    return root


def test_umi_has_jpeg_xl_cameras_and_its_next_pose_as_the_action(tmp_path):
    values = np.arange(70.0).reshape(10, 7)
    arrays = dict(zip(("eef_pos", "eef_rot_axis_angle", "gripper_width"), np.split(values, [3, 6], 1), strict=True))
    root = create_replay_buffer(tmp_path, {f"robot0_{key}": array for key, array in arrays.items()})
    images = np.random.default_rng(0).integers(256, size=(10, 16, 16, 3), dtype=np.uint8)
    root.create_array(
        "data/camera0_rgb", data=images, chunks=(1, 16, 16, 3), compressors=imagecodecs.numcodecs.Jpegxl(lossless=True)
    )
    data = deftly.open_dataset(tmp_path)
    np.testing.assert_array_equal(data.read("camera0_rgb"), images)
    np.testing.assert_array_equal(data[0]["action"], values[[1, 2, 3, 3]])
    header = tmp_path / "data/camera0_rgb/.zarray"
    header.write_text(header.read_text().replace("imagecodecs_jpegxl", "unknown"))
    data = deftly.open_dataset(tmp_path)
    assert [(problem.kind, problem.key) for problem in data.problems] == [("left_out", "camera0_rgb")]


def test_videos_beside_a_replay_buffer_are_sampled_at_its_rate(tmp_path):
    create_replay_buffer(
        tmp_path / "replay_buffer.zarr", {"action": np.ones((10, 2)), "timestamp": 1e9 + np.arange(10) / 10}
    )
    for episode in "01":
        (tmp_path / "videos" / episode).mkdir(parents=True)
        with av.open(str(tmp_path / "videos" / episode / "0.mp4"), "w") as container:
            stream = container.add_stream("libx264", 30, {"crf": "1"}, width=32, height=32)
            for index in range(18):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 10 * index, np.uint8))))
            container.mux(stream.encode())
    data = deftly.open_dataset(tmp_path)
    np.testing.assert_allclose(data[1]["camera_0"][:, 0, 0, 0], 30 * np.arange(6), atol=3)
    np.testing.assert_array_equal(list(data.stream("camera_0", 1, 4)), data[1]["camera_0"][4:])


def test_libero_observation_precedes_its_action(tmp_path):
    with h5py.File(tmp_path / "task_demo.hdf5", "w") as file:
        file.create_group("data").attrs["bddl_file_name"] = "task.bddl"
        actions = np.arange(1.0, 6)[:, None]
        file["data/demo_0/actions"] = actions
        file["data/demo_0/obs/ee_pos"] = actions.cumsum(0)  # recorded after each step
        file["data/demo_0/states"] = actions.cumsum(0) - actions
    episode = deftly.open_dataset(tmp_path)[0]
    np.testing.assert_array_equal(np.diff(episode["obs/ee_pos"], axis=0), episode["action"][:-1])
    np.testing.assert_array_equal(episode["obs/ee_pos"], episode["states"])


def test_npz_episode_directories_open_with_or_without_their_parent(tmp_path):
    paths = [tmp_path / f"episode_{index}" / "trajectory.npz" for index in (2, 10)]
    for offset, path in enumerate(paths):
        path.parent.mkdir()
        np.savez(path, observations=offset + np.arange(4.0)[:, None], actions=np.ones((3, 1)))
    for source in (tmp_path, paths):
        assert deftly.open_dataset(source).read("observations").ravel().tolist() == [0, 1, 2, 1, 2, 3]


def write_camera_dataset(path, episode_count=3):
    with deftly.DatasetWriter(path, 10) as writer:
        for index in range(episode_count):
            writer.add_episode({"image": np.full((4, 16, 16, 3), 50 * index, np.uint8), "action": np.ones((4, 1))})
    return path


@pytest.mark.parametrize("pattern", ["data/*/*1.parquet", "videos/*/*/*1.mp4"])
def test_git_lfs_pointer_is_named(tmp_path, pattern):
    (file,) = write_camera_dataset(tmp_path).glob(pattern)
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        deftly.open_dataset(tmp_path).read("image")


def test_only_the_selected_episodes_videos_are_fetched(tmp_path, monkeypatch):
    repository = write_camera_dataset(tmp_path / "repository")

    def copy_snapshot(name, allow_patterns=("*",), ignore_patterns=(), **_):
        for file in filter(lambda path: path.is_file(), repository.rglob("*")):
            name = file.relative_to(repository).as_posix()
            is_allowed, is_ignored = (
                any(fnmatch.fnmatch(name, text) for text in patterns) for patterns in (allow_patterns, ignore_patterns)
            )
            if is_allowed and not is_ignored:
                (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, tmp_path / "snapshot" / name)
        return tmp_path / "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", copy_snapshot)
    data = deftly.convert("hf://owner/name", tmp_path / "out", episodes="1")
    assert [file.name for file in (tmp_path / "snapshot").rglob("*.mp4")] == ["file-001.mp4"]
    np.testing.assert_allclose(data.read("image"), 50, atol=3)


@pytest.mark.parametrize(("dtype", "shape"), [(np.uint16, (16, 20)), (np.float32, (16, 20, 1))])
def test_depth_is_written_exactly_and_declared_as_depth(tmp_path, dtype, shape):
    depth = np.random.default_rng(0).uniform(0, 60_000, (3, *shape)).astype(dtype)
    data = deftly.convert([{"depth": depth, "action": np.ones((3, 1))}], tmp_path, rate=10)
    np.testing.assert_array_equal(data.read("depth"), depth, strict=True)
    assert data.feature("depth").declaration.entry["info"]["is_depth_map"]


def test_depth_video_is_within_its_quantization_and_is_copied_exactly(tmp_path):
    depth = np.random.default_rng(0).uniform(0.1, 3, (3, 64, 64, 1)).astype(np.float32)
    depth[:, 0] = 0
    entry = {"dtype": "video", "shape": [64, 64, 1], "info": {"is_depth_map": True, "depth_unit": "m"}}
    with deftly.DatasetWriter(
        tmp_path / "a", 10, declarations={"depth": Declaration("observation.depth", entry)}
    ) as writer:
        writer.add_episode({"depth": depth, "action": np.ones((3, 1))})
    decoded = deftly.open_dataset(tmp_path / "a").read("depth")
    np.testing.assert_allclose(decoded, depth, atol=0.0012)
    np.testing.assert_array_equal(deftly.convert(tmp_path / "a", tmp_path / "b").read("depth"), decoded)


def test_only_a_camera_that_repeats_while_the_robot_moves_is_frozen():
    states = np.r_[np.zeros(40), np.linspace(0, 1, 40)][:, None]
    images = np.zeros((80, 16, 16, 3), np.uint8) + (30 + 200 * states[:, None, None]).astype(np.uint8)
    episodes = [
        {"state": states, "image": frames, "action": states + 1}
        for frames in (images, images[np.arange(80).clip(max=50)])
    ]
    problems = deftly.inspect(episodes, report=False).problems
    assert [(problem.episode, problem.key) for problem in problems if problem.kind == "frozen_video"] == [(1, "image")]


def test_several_action_features_are_concatenated(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 30, 5)).astype(np.float32)
    episodes = [{"joints": rows[:, :1], "target": rows[:, 1:4], "grip": rows[:, 4]} for rows in values]
    action = ["target[0:2]", "grip"]
    window = deftly.WindowDataset(episodes, action=action, horizon=2)[0]
    assert window.keys() == {"joints", "action", "action_is_pad"}
    np.testing.assert_array_equal(window["action"], values[0][:2, [1, 2, 4]])
    deftly.train(episodes, tmp_path, **TINY_OPTIONS | {"steps": 2}, action=action)
    assert [dim.name for dim in deftly.load(tmp_path).spec.actions] == ["target[0]", "target[1]", "grip[0]"]
    assert deftly.evaluate_on_data(tmp_path, [episodes[0] | {"grip": -values[0, :, 4]}], report=False).episodes


DEPTH_SCRIPT = """
import sys
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root, key = sys.argv[1], "observation.depth"
if sys.argv[2] == "write":
    entry = {"dtype": "video", "shape": (64, 64, 1), "names": ["height", "width", "channels"]}
    features = {key: entry | {"info": {"is_depth_map": True}}, "action": {"dtype": "float32", "shape": (1,)}}
    dataset = LeRobotDataset.create("local/depth", 10, features, root=f"{root}/source")
    for depth in np.load(f"{root}/depth.npy"):
        dataset.add_frame({key: depth, "action": np.ones(1, np.float32), "task": "look"})
    dataset.save_episode()
    dataset.finalize()
for name in sys.argv[3:]:
    dataset = LeRobotDataset("local/depth", root=f"{root}/{name}", video_backend="pyav")
    assert dataset.meta.depth_keys == [key]
    np.save(f"{root}/{name}.npy", [frame[key][0].numpy() for frame in map(dataset.__getitem__, range(3))])
"""


def test_depth_passes_to_and_from_lerobot(tmp_path, lerobot_python):
    depth = np.random.default_rng(0).integers(200, 3000, (3, 64, 64, 1), np.uint16)
    np.save(tmp_path / "depth.npy", depth)
    command = [lerobot_python, "-c", DEPTH_SCRIPT, tmp_path]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    subprocess.run([*command, "write"], check=True, env=environment)
    np.testing.assert_allclose(deftly.open_dataset(tmp_path / "source").read("observation.depth"), depth, atol=1.2)
    deftly.convert(tmp_path / "source", tmp_path / "video")
    deftly.convert([{"depth": depth, "action": np.ones((3, 1))}], tmp_path / "images", rate=10)
    subprocess.run([*command, "read", "video", "images"], check=True, env=environment)
    np.testing.assert_allclose(np.load(tmp_path / "video.npy"), depth[..., 0], atol=2)
    np.testing.assert_array_equal(np.load(tmp_path / "images.npy"), depth[..., 0])
