"""HDF5 attributes, controller metadata and file locks."""

import json

import h5py
import numpy as np
import pytest

import deftly
from deftly.data.keys import list_default_observations
from deftly.errors import InputError

ISAAC_KEYS = ("actions", "processed_actions", "obs/actions", "obs/eef_pos", "obs/datagen_info/subtask_term_signals/a")


def write_demos(path, successes=(True,), action_size=7, env_kwargs=None):
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps({"env_kwargs": env_kwargs or {}})
        for index, success in enumerate(successes):
            group = file.create_group(f"data/demo_{index}")
            group.attrs["success"] = success
            group.update(dict.fromkeys(ISAAC_KEYS, np.full((4, action_size), index, np.float32)))
        file["mask/train"] = np.array([f"demo_{index}" for index in range(len(successes))], "S")
    return path


@pytest.mark.parametrize("successes", [(True, False, True), (1, 0, 1), ("True", "False", "True")])
def test_failed_episodes_are_excluded(tmp_path, successes):
    data = deftly.open_dataset(write_demos(tmp_path / "demos.hdf5", successes))
    assert [episode["action"][0, 0] for episode in data] == [0, 2]
    assert data.masks == {"train": [0, 1]}
    (problem,) = data.problems
    assert problem.message == "1 of 3 episodes have the attribute success=False, and are left out: demo_1."


def test_file_with_only_failed_episodes_is_excluded(tmp_path):
    write_demos(tmp_path / "demos.hdf5", (True, True))
    path = write_demos(tmp_path / "demos_failed.hdf5", (False,))
    assert len(deftly.open_dataset(tmp_path)) == 2
    with pytest.raises(InputError, match=r"Every episode .* success=False"):
        deftly.open_dataset(path)


def test_isaac_lab_annotations_are_not_observed(tmp_path):
    data = deftly.open_dataset(write_demos(tmp_path / "demos.hdf5"))
    assert (
        list_default_observations(data)
        == list_default_observations(deftly.convert(data, tmp_path / "out"))
        == ["obs/eef_pos"]
    )


@pytest.mark.parametrize(
    ("mode", "locking"), [("r", None), ("r+", None), ("r", True), ("r", False), ("r", "best-effort")]
)
def test_file_already_open_in_this_process_is_readable(tmp_path, mode, locking):
    path = write_demos(tmp_path / "demos.hdf5", (True, True))
    with h5py.File(path, mode, locking=locking) as file:
        assert deftly.open_dataset(path)[1]["action"].tolist() == file["data/demo_1/actions"][:].tolist()


OSC = {"type": "OSC_POSE", "control_delta": True}
DELTA_KINDS = ["delta"] * 6 + ["position"]


@pytest.mark.parametrize(
    ("name", "controller", "robot_count", "expected"),
    [
        ("low_dim", OSC, 1, DELTA_KINDS),
        ("low_dim", OSC, 2, DELTA_KINDS * 2),
        ("low_dim", OSC | {"control_delta": False}, 1, ["position"] * 7),
        ("low_dim", OSC | {"type": "OSC_POSITION"}, 1, ["delta"] * 3 + ["position"]),
        ("low_dim", {"body_parts": {"right": {"type": "OSC_POSE", "input_type": "delta"}}}, 1, DELTA_KINDS),
        ("low_dim", {"type": "JOINT_VELOCITY"}, 1, ["velocity"] * 7 + ["position"]),
        ("low_dim", OSC | {"impedance_mode": "variable_kp"}, 1, ["unknown"] * 7),
        ("low_dim", OSC, 1, ["unknown"] * 10),
        ("low_dim", {"type": "OSC_POSE"}, 1, ["unknown"] * 7),
        ("low_dim", None, 1, ["unknown"] * 7),
        ("low_dim_abs", OSC, 1, ["unknown"] * 7),
    ],
)
def test_action_kinds_come_from_the_controller(tmp_path, name, controller, robot_count, expected):
    env_kwargs = {"controller_configs": controller, "robots": ["Panda"] * robot_count}
    path = write_demos(tmp_path / f"{name}.hdf5", action_size=len(expected), env_kwargs=env_kwargs)
    assert [dim.kind for dim in deftly.open_dataset(path).action_dims()] == expected
