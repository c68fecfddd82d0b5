"""What `train` observes without --obs, and that no camera is omitted without a reason."""

import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import deftly
from deftly.data.keys import describe_omitted_features, list_default_observations, list_default_sensors
from deftly.errors import InputError
from recordings import assert_episodes_match, create_episodes, create_images, write_lerobot, write_video


def create_dataset(cameras, **shapes):
    arrays = {key: np.ones((5, *shape)) for key, shape in ({"state": (5,), "action": (2,)} | shapes).items()}
    return deftly.open_dataset([arrays | dict.fromkeys(cameras, create_images(5))])


def test_cameras_are_observed_under_any_key(tmp_path):
    data = create_dataset(["image", "wrist_image", "video.ego_view", "next_obs/image"])
    converted = deftly.convert(data, tmp_path)
    for source in (data, converted, deftly.open_dataset([converted, converted])):
        assert sorted(list_default_sensors(source)) == ["image", "video.ego_view", "wrist_image"]
        assert describe_omitted_features(source) == []


@pytest.mark.parametrize(
    ("shapes", "vectors", "sensors"),
    [
        ({"environment_state": (3,)}, ["state", "environment_state"], []),
        ({"keypoint": (9, 2)}, ["state"], []),
        ({"keypoint": (21, 3)}, ["state"], ["obs/object_camera"]),
        ({"next.environment_state": (3,)}, ["state"], ["obs/object_camera"]),
    ],
)
def test_cameras_are_omitted_only_if_object_poses_are_observed(shapes, vectors, sensors):
    data = create_dataset(["obs/object_camera"], **shapes)
    assert (list_default_observations(data), list_default_sensors(data)) == (vectors, sensors)
    assert ["objects' poses" in note for note in describe_omitted_features(data)] == [True] * (not sensors)


def test_a_camera_is_omitted_only_if_most_videos_are_missing(tmp_path):
    root = write_lerobot(tmp_path / "data", "v2.1")
    (root / "videos/000/cam/0.mp4").unlink()
    assert list_default_sensors(deftly.open_dataset(root)) == ["cam"]
    with pytest.raises(InputError, match=r"0\.mp4 is missing.*--episodes"):
        deftly.train(root, tmp_path / "run", steps=1)
    (root / "videos/000/cam/1.mp4").unlink()
    data = deftly.open_dataset(root)
    assert list_default_sensors(data) == []
    assert describe_omitted_features(data) == ["'cam' is not observed, as its videos are missing for 2 of 3 episodes."]


def test_a_camera_that_mixing_drops_is_described():
    (note,) = describe_omitted_features(deftly.open_dataset([create_dataset(["top"]), create_dataset([])]))
    assert note.startswith("'top': left out of the mixture")


@pytest.mark.parametrize("damage", ["corrupt", "deleted", "no_video_columns"])
def test_videos_are_located_without_the_episode_metadata(tmp_path, damage):
    root = write_lerobot(tmp_path, "v3.0")
    images = [episode["img"] for episode in create_episodes()]
    write_video(root / "videos/cam/000/000.mp4", np.concatenate(images[:2]))
    write_video(root / "videos/cam/000/001.mp4", images[2])
    path = root / "meta/episodes/chunk-000/file-000.parquet"
    if damage == "corrupt":
        path.write_bytes(b"PAR1")
    elif damage == "deleted":
        shutil.rmtree(root / "meta/episodes")
    else:
        pq.write_table(pa.table({"episode_index": [0, 1, 2]}), path)
    data = deftly.open_dataset(root)
    assert list_default_sensors(data) == ["cam"]
    assert_episodes_match(data, img="cam", tolerance=4)

    write_video(root / "videos/cam/000/001.mp4", images[2][:-1])
    data = deftly.open_dataset(root)
    assert list_default_sensors(data) == ["cam"]
    with pytest.raises(InputError, match="does not locate its frames"):
        data[2]["cam"]


def test_a_wrong_video_path_does_not_omit_the_camera(tmp_path):
    data = deftly.open_dataset(write_lerobot(tmp_path, "v2.1", video_path=None))
    assert list_default_sensors(data) == ["cam"]
    with pytest.raises(InputError, match="does not locate its frames"):
        data[0]["cam"]


def test_a_damaged_first_image_does_not_omit_the_camera(tmp_path):
    root = write_lerobot(tmp_path, "v3.0")
    path = root / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path).append_column("cam", pa.array([{"bytes": b"x", "path": "a.png"}] * 28)), path)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["cam"]["dtype"] = "image"
    (root / "meta/info.json").write_text(json.dumps(info))
    data = deftly.open_dataset(root)
    assert list_default_sensors(data) == ["cam"]
    with pytest.raises(InputError, match=r"'cam', episode 0, frame 0: .* is damaged"):
        data[0]["cam"]


def test_a_camera_with_too_few_frames_is_described(tmp_path):
    arrays = {"action": np.ones((9, 2)), "observations/qpos": np.ones((9, 2)), "top": create_images(7)}
    (tmp_path / "npz").mkdir()
    for index in range(2):
        np.savez(tmp_path / f"npz/{index}.npz", **arrays)
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file.update(arrays)
    for path in (tmp_path / "npz", tmp_path / "episode_0.hdf5"):
        assert describe_omitted_features(deftly.open_dataset(path)) == ["'top': left out, as it has 7 rows and not 9."]


def test_training_explains_an_omitted_camera_and_observes_it_in_episodes_that_have_it(tmp_path, capfd, quickly):
    root = write_lerobot(tmp_path / "data", "v2.1")
    shutil.rmtree(root / "videos/000")
    deftly.train(root, tmp_path / "all", steps=1, batch_size=2)
    assert "'cam' is not observed, as its videos are missing for 2 of 3 episodes." in capfd.readouterr().err
    deftly.train(root, tmp_path / "last", episodes="2", steps=1, batch_size=2)
    assert "cam" in deftly.load(tmp_path / "last", compiled=False).spec.observations
