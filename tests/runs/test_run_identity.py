"""A run's identity covers every input that affects it, and its manifest has no ignored key."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import deftly
import scenes
from deftly.errors import InputError
from toys import TINY_OPTIONS, generate_reach_episodes

pytestmark = pytest.mark.usefixtures("quickly")
OPTIONS = TINY_OPTIONS | {"steps": 2, "batch_size": 4, "width": 8, "holdout": 0}


def create_dataset(changed_frame=None):
    episodes = generate_reach_episodes(12)
    for episode in episodes:
        episode["top"] = np.stack([scenes.render_image(position) for position in episode["action"]])
    if changed_frame:
        episode_index, frame_index = changed_frame
        episodes[episode_index]["top"][frame_index] = 0
    return deftly.Dataset.from_episodes(episodes, rate=20)


def replace_feature(data, key, **fields):
    return replace(data, features=data.features | {key: replace(data.features[key], **fields)})


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """The first test that uses it trains a run in it. For the others, `train` finds that run finished."""
    return tmp_path_factory.mktemp("run")


@pytest.mark.parametrize(
    ("change_dataset", "message"),
    [
        (lambda data: replace(data, rate=50), "data_rate was 20, now 50"),
        (lambda data: replace(data, tasks=["reach"] * 12), "instructions was"),
        (lambda data: replace_feature(data, "action", names=("a.pos", "b.vel")), r"b\.vel \(velocity"),
        (lambda data: replace_feature(data, "action", units=("mm", "mm")), "mm"),
        (lambda data: replace_feature(data, "state", names=tuple("abcd")), "observation_names was"),
        (lambda data: replace_feature(data, "state", units=("m",) * 4), "observation_units was"),
        (lambda data: create_dataset(changed_frame=(5, 17)), "sensor_content was"),
    ],
)
def test_changed_data_is_a_different_run(shared_directory, change_dataset, message):
    for _ in range(2):
        deftly.train(create_dataset(), shared_directory, **OPTIONS, obs=["state", "top"])
    with pytest.raises(InputError, match=message):
        deftly.train(change_dataset(create_dataset()), shared_directory, **OPTIONS, obs=["state", "top"])


def test_video_identity_depends_on_content_and_not_on_path(tmp_path):
    for name, changed_frame in (("original", None), ("changed", (5, 17))):
        deftly.convert(create_dataset(changed_frame), tmp_path / name, lossless=True)
    deftly.train(tmp_path / "original", tmp_path / "run", **OPTIONS)
    deftly.train(shutil.move(tmp_path / "original", tmp_path / "moved"), tmp_path / "run", **OPTIONS)
    with pytest.raises(InputError, match="sensor_content was"):
        deftly.train(tmp_path / "changed", tmp_path / "run", **OPTIONS)


@pytest.fixture
def state_run(tmp_path, quickly):
    deftly.train(generate_reach_episodes(4), tmp_path / "source", **OPTIONS, action_units="m", action_kinds="position")
    return tmp_path / "source"


@pytest.mark.parametrize(
    "select_record",
    [
        lambda manifest: manifest,
        lambda manifest: manifest["model"],
        lambda manifest: manifest["model"]["policy"]["sampling"],
        lambda manifest: manifest["model"]["policy"]["features"]["actions"][1],
    ],
)
def test_unknown_manifest_key_raises_with_its_name(state_run, select_record):
    manifest = json.loads((state_run / "run.json").read_text())
    select_record(manifest)["temperature"] = 0.5
    (state_run / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"unknown key.*temperature"):
        deftly.load(state_run)


def test_config_file_reproduces_the_run(state_run, tmp_path):
    deftly.train(generate_reach_episodes(4), tmp_path / "copy", config=state_run / "config.json")
    assert (tmp_path / "copy/weights.safetensors").read_bytes() == (state_run / "weights.safetensors").read_bytes()
    with pytest.raises(InputError, match=r"\(seed was 0, now 1\)"):
        deftly.train(generate_reach_episodes(4), tmp_path / "copy", config=state_run, seed=1)


def test_derived_run_depends_on_the_action_kinds_and_units_of_its_source(state_run, tmp_path):
    deftly.compose([state_run, state_run], tmp_path / "composed")
    deftly.configure(state_run, action_kinds=["position", "velocity"])
    with pytest.raises(InputError, match="action_kinds was"):
        deftly.compose([state_run, state_run], tmp_path / "composed")
    millimeter_data = replace_feature(deftly.open_dataset(generate_reach_episodes(2)), "action", units=("mm", "mm"))
    with pytest.raises(InputError, match=r"(?s)actions differ.*mm"):
        deftly.finetune(state_run, data=millimeter_data, out=tmp_path / "finetuned")


def test_only_a_run_with_one_training_dataset_requires_that_dataset(state_run, tmp_path):
    other_data = generate_reach_episodes(4, seed=2)
    with pytest.raises(InputError, match=r"is not the data that .* was trained on"):
        deftly.distill(state_run, tmp_path / "student", data=other_data)
    deftly.finetune(state_run, data=generate_reach_episodes(4, seed=1), out=tmp_path / "finetuned", steps=2)
    with pytest.raises(InputError, match=r"no single training dataset.*--data"):
        deftly.distill(tmp_path / "finetuned", tmp_path / "student")
    assert deftly.distill(tmp_path / "finetuned", tmp_path / "student", data=other_data, steps=2).steps == 2
