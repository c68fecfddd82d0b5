import json
import shutil

import cv2
import gymnasium
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import deftly
from deftly.data.keys import list_default_observations
from deftly.errors import InputError
from recordings import assert_episodes_match, create_episodes, list_problem_locations, write_lerobot, write_video
from toys import TINY_OPTIONS

LEROBOT_KEYS = {"state": "observation.state", "img": "cam", "tolerance": 4}


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_lerobot_versions_open(tmp_path, version):
    data = deftly.open_dataset(write_lerobot(tmp_path / "mon jeu [1]", version))
    assert_episodes_match(data, **LEROBOT_KEYS)
    assert (data.rate, data[2].task, data.problems) == (10, "stack", [])
    assert data.features["observation.state"].names == ("a", "b", "c")
    assert [dim.kind for dim in data.action_dims()] == ["position", "velocity"]


def test_lerobot_rows_override_metadata(tmp_path):
    source = create_episodes((12, 0, 9))
    data = deftly.open_dataset(write_lerobot(tmp_path, "v2.1", source, total_frames=5000, fps=30))
    assert_episodes_match(data, [source[0], source[2]], **LEROBOT_KEYS)
    assert data.rate == 10
    text = " ".join(map(str, data.problems))
    assert all(
        part in text for part in ("total_frames as 5000", "fps as 30", "episode_index 1 is listed but has no rows")
    )


def test_damaged_file_fails_only_the_reads_that_use_it(tmp_path):
    root = write_lerobot(tmp_path, "v2.1", create_episodes((12, 7, 9, 5)))
    (root / "videos/000/cam/0.mp4").unlink()
    write_video(root / "videos/000/cam/1.mp4", create_episodes()[1]["img"][:4])
    (root / "data/chunk-001/episode_000003.parquet").write_bytes(b"PAR1")
    data = deftly.open_dataset(root)
    assert_episodes_match(data, state="observation.state")
    assert_episodes_match(data[2:], create_episodes()[2:], **LEROBOT_KEYS)
    with pytest.raises(InputError, match=r"'cam', episode 0: .*0\.mp4 is missing"):
        data[0]["cam"]
    with pytest.raises(InputError, match=r"episode 1, frame 4: .*1\.mp4 is damaged: it ends after 4 of 7"):
        data[1]["cam"]
    assert any("episode_000003.parquet is damaged" in problem.message for problem in data.problems)


@pytest.mark.parametrize("field", ["data_path", "video_path"])
@pytest.mark.parametrize("template", ["../other/{episode_index}.mp4", "/tmp/{episode_index}.mp4", "a\\..\\..\\b"])
def test_metadata_paths_outside_the_dataset_are_rejected(tmp_path, field, template):
    with pytest.raises(InputError, match="outside"):
        deftly.open_dataset(write_lerobot(tmp_path, "v2.1", **{field: template}))


def test_hub_uri_downloads_the_named_revision(tmp_path, monkeypatch):
    root = write_lerobot(tmp_path, "v3.0")
    download_calls = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **options: download_calls.append((name, options)) or str(root)
    )
    assert_episodes_match(deftly.open_dataset("hf://owner/name@v3.0"))
    assert download_calls == [("owner/name", {"repo_type": "dataset", "revision": "v3.0"})]
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: open(tmp_path / "none"))  # noqa: PTH123, SIM115
    with pytest.raises(InputError, match="Cannot fetch hf://owner/name"):
        deftly.open_dataset("hf://owner/name")


def write_robomimic(path):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(
            total=999,
            env_args=json.dumps({"env_kwargs": {"control_freq": 20}}),
            problem_info=json.dumps({"language_instruction": "open the drawer"}),
        )
        for index, episode in zip((1, 2, 10), create_episodes(), strict=True):
            group = file.create_group(f"data/demo_{index}")
            group["actions"], group["obs/arm/joints"], group["next_obs/joints"] = (
                episode["action"],
                *[episode["state"]] * 2,
            )
            group["obs/view"] = episode["img"].transpose(0, 3, 1, 2) / 255
            group["initial_state/articulation/robot/root_pose"] = np.zeros((1, 7))
        file["data/demo_3/actions"] = np.zeros((0, 2))
        file["mask/train"] = np.array(["demo_10", "demo_1"], "S")
        file["mask/valid"] = np.array(["demo_2"], "S")
    return path


def test_robomimic_libero_and_isaac_lab_layouts_open(tmp_path):
    data = deftly.open_dataset(write_robomimic(tmp_path / "demo.hdf5"))
    assert_episodes_match(data, state="obs/arm/joints", img="obs/view")
    assert (data.rate, data[0].task, data.masks) == (20, "open the drawer", {"train": [0, 2], "valid": [1]})
    assert [problem.kind for problem in data.problems] == ["false_metadata", "empty_episode"]
    assert list_default_observations(data) == ["obs/arm/joints"]


def test_hdf5_external_links_are_rejected(tmp_path):
    write_robomimic(tmp_path / "other.hdf5")
    with h5py.File(write_robomimic(tmp_path / "demo.hdf5"), "a") as file:
        file["data/demo_4"] = h5py.ExternalLink("other.hdf5", "data/demo_1")
    with pytest.raises(InputError, match="outside the dataset"):
        deftly.open_dataset(tmp_path / "demo.hdf5")


@pytest.mark.parametrize("compressed", [False, True])
def test_aloha_directory_opens(tmp_path, compressed):
    for index, episode in zip((1, 2, 10), create_episodes(), strict=True):
        with h5py.File(tmp_path / f"episode_{index}.hdf5", "w") as file:
            file["action"], file["observations/qpos"], file["observations/qvel"] = (
                episode["action"],
                *[episode["state"]] * 2,
            )
            frames = episode["img"]
            if compressed:  # as ALOHA's recorder does: OpenCV's JPEG, padded to one length
                jpegs = [cv2.imencode(".jpg", frame)[1].ravel() for frame in frames]
                frames = np.stack([np.pad(jpeg, (0, 2000 - len(jpeg))) for jpeg in jpegs])
                file["compress_len"] = [list(map(len, jpegs))]
            file["observations/images/top"] = frames
    (tmp_path / "episode_0.hdf5").write_bytes(b"truncated")
    data = deftly.open_dataset(tmp_path)
    assert_episodes_match(data, state="observations/qpos", img="observations/images/top", tolerance=3)
    assert list_problem_locations(data.problems) == [("unreadable", None, None, None)]
    assert list_default_observations(data) == ["observations/qpos"]


def create_flat_arrays():
    concatenated = {key: np.concatenate([episode[key] for episode in create_episodes()]) for key in ("state", "action")}
    return {"observations": concatenated["state"], "actions": concatenated["action"], "terminals": np.arange(28) == 11}


def test_d4rl_ends_episodes_at_terminals_and_timeouts(tmp_path):
    with h5py.File(tmp_path / "maze.hdf5", "w") as file:
        file.update(
            create_flat_arrays()
            | {"timeouts": np.arange(28) == 18, "infos/goal": np.zeros((28, 2)), "metadata/seed": 3}
        )
    assert_episodes_match(deftly.open_dataset(tmp_path / "maze.hdf5"), state="observations")


def test_flat_stacked_and_per_episode_npz_open(tmp_path):
    np.savez_compressed(
        tmp_path / "cube.npz", **create_flat_arrays() | {"terminals": np.isin(np.arange(28), [11, 18, 27])}
    )
    assert_episodes_match(deftly.open_dataset(tmp_path / "cube.npz"), state="observations")
    equal_length_episodes = create_episodes((5, 5))
    np.savez(
        tmp_path / "stacked.npz",
        **{key: np.stack([episode[key] for episode in equal_length_episodes]) for key in equal_length_episodes[0]},
    )
    assert_episodes_match(
        deftly.open_dataset(tmp_path / "stacked.npz"), equal_length_episodes, state="state", img="img"
    )
    (tmp_path / "episodes").mkdir()
    for index, episode in zip((1, 2, 10), create_episodes(), strict=True):
        np.savez(tmp_path / f"episodes/run{index}.npz", **episode, notes=np.array([{"pickled": True}]))
    data = deftly.open_dataset(tmp_path / "episodes")
    assert_episodes_match(data, state="state", img="img")
    assert "never unpickles" in data.problems[0].message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari_storage_formats_open(tmp_path, monkeypatch, storage):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    box = gymnasium.spaces.Box
    buffers = []
    for episode in create_episodes():
        length = len(episode["action"])
        observations = {key: np.concatenate([episode[key], episode[key][-1:]]) for key in ("state", "img")}
        flags = {"terminations": np.arange(length) == length - 1, "truncations": np.zeros(length, bool)}
        buffers.append(
            EpisodeBuffer(observations=observations, actions=episode["action"], rewards=np.ones(length), **flags)
        )
    space = gymnasium.spaces.Dict(state=box(-9, 9, (3,)), img=box(0, 255, (32, 48, 3), np.uint8))
    minari.create_dataset_from_buffers(
        "toy-v0", buffers, observation_space=space, action_space=box(-9, 9, (2,)), data_format=storage
    )
    data = deftly.open_dataset(tmp_path / "toy-v0")
    assert_episodes_match(data, state="observations/state", img="observations/img", tolerance=3)
    assert not data.problems


def test_episode_ends_beyond_the_row_count_are_reported():
    data = deftly.open_dataset({"action": np.zeros((10, 2)), "episode_ends": [4, 12, 20]})
    assert data.lengths.tolist() == [4, 6]
    assert [problem.kind for problem in data.problems] == ["false_metadata", "empty_episode"]


def test_unknown_hdf5_layout_error_lists_its_contents(tmp_path):
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["layer"] = [1]
    with pytest.raises(InputError, match=r"contains layer\. Supported"):
        deftly.open_dataset(tmp_path / "weights.h5")


def test_mixture_keeps_shared_features(tmp_path, quickly):
    first = write_lerobot(tmp_path / "a", "v2.1")
    second = deftly.convert(write_lerobot(tmp_path / "b", "v3.0"), tmp_path / "c", leave_out=["cam"])
    data = deftly.open_dataset([first, second])
    assert_episodes_match(data, create_episodes() * 2, state="observation.state")
    assert ("left_out", "cam", None, None) in list_problem_locations(data.problems)
    assert_episodes_match(deftly.open_dataset([first, tmp_path / "b"]), create_episodes() * 2, **LEROBOT_KEYS)
    assert (
        "6 episodes" in deftly.train([first, tmp_path / "c"], tmp_path / "run", **TINY_OPTIONS | {"steps": 2}).notes[0]
    )

    without_state = deftly.convert(second, tmp_path / "without_state", leave_out=["observation.state"])
    with pytest.raises(InputError, match=r"nothing usual to observe.*without_state has no 'observation.state'"):
        deftly.train([first, without_state], tmp_path / "nothing")

    info = shutil.copytree(first, tmp_path / "swapped") / "meta/info.json"
    info.write_text(info.read_text().replace('"a.pos", "b.vel"', '"b.vel", "a.pos"'))
    with pytest.raises(InputError, match=r"Cannot mix.*'a.pos', 'b.vel'.*'b.vel', 'a.pos'"):
        deftly.open_dataset([first, tmp_path / "swapped"])
    with pytest.raises(InputError, match=r"10 Hz with .* 20 Hz"):
        deftly.open_dataset([first, write_robomimic(tmp_path / "demo.hdf5")])


EXPECTED_COUNTS = {
    "pusht.zarr": (206, 25_650),
    "adroit_hammer_points.zarr": (10, 1000),
    "lerobot_v21_g1_bottle": (100, 35_965),
    "lerobot_v21_koch_screwdriver": (5, 1217),
    "lerobot_v30_rebot": (1, 871),
    "lerobot_v30_reachy2_apple": (3, 899),
    "lerobot_v30_pusht_video": (12, 1684),
    "lerobot_v30_pusht_images": (3, 372),
    "robosuite_lift": (1, 412),
    "robosuite_door": (1, 261),
    "maze2d-umaze-v1.hdf5": (137, 10_000),
    "maze2d-medium-v1-sparse.hdf5": (63, 10_000),
}


@pytest.mark.realdata
@pytest.mark.parametrize("name", EXPECTED_COUNTS)
def test_real_datasets_have_expected_counts_and_train(demos_directory, tmp_path, name, quickly):
    data = deftly.open_dataset(demos_directory / name)
    assert (len(data), data.frames) == EXPECTED_COUNTS[name]
    deftly.train(data, tmp_path, **TINY_OPTIONS | {"sampling_steps": 1})
    policy = deftly.load(tmp_path)
    assert policy.act({key: data[0][key][0] for key in policy.spec.observations}).shape == data[0]["action"][0].shape


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("name", "first_episode", "tolerance"), [("lerobot_v30_pusht_video", 0, 2), ("lerobot_v30_pusht_images", 12, 0)]
)
def test_lerobot_written_frames_match_their_source(demos_directory, name, first_episode, tolerance):
    source = deftly.open_dataset(demos_directory / "pusht.zarr")
    for index, episode in enumerate(deftly.open_dataset(demos_directory / name), first_episode):
        actual = episode["observation.image"].astype(float)
        expected = source[index]["img"]
        errors = [np.abs(actual - np.roll(expected, shift, 0)).mean((1, 2, 3)) for shift in (0, 1, -1)]
        assert errors[0].max() <= tolerance
        assert errors[0].mean() < min(errors[1].mean(), errors[2].mean())  # no off-by-one frame shift
        assert np.array_equal(episode["action"], source[index]["action"])
