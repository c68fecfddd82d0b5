"""`finetune` on new demonstrations."""

import numpy as np
import pytest

import deftly
from shared_runs import generate_bimodal_episodes, measure_mode_frequencies, train_bimodal_student
from toys import TINY_OPTIONS, generate_reach_episodes

pytestmark = pytest.mark.usefixtures("quickly")


def generate_scaled_episodes(gain, episode_count=40, seed=1):
    """The reaching task's observations, with each commanded displacement multiplied by `gain`."""
    episodes = generate_reach_episodes(episode_count, seed)
    for episode in episodes:
        position = episode["state"][:, :2]
        episode["action"] = position + gain * (episode["action"] - position)
    return episodes


def compute_action_error(policy, gain=1, **observations):
    """Return the mean absolute error on held-out episodes of `generate_scaled_episodes`."""
    episodes = generate_scaled_episodes(gain, 20, seed=7)
    states, actions = (np.stack([episode[key][2:4] for episode in episodes]) for key in ("state", "action"))
    chunks = policy.predict({"state": states, **observations}, np.zeros(policy.spec.noise_shape(len(states))))
    return np.abs(chunks[:, 0] - actions[:, 1]).mean()


def test_adapters_add_tasks_without_changing_earlier_ones(reach_run, tmp_path):
    retreat = {"data": generate_scaled_episodes(-1), "instruction": "run away from it"}
    approach = {"data": generate_scaled_episodes(0.3), "instruction": "creep up slowly"}
    with pytest.raises(deftly.InputError, match="--existing-instructions"):
        deftly.finetune(reach_run, out=tmp_path / "two", **retreat)
    options = {"steps": 250, "batch_size": 128}
    deftly.finetune(reach_run, out=tmp_path / "two", existing_instructions="go to it", **retreat, **options)
    deftly.finetune(tmp_path / "two", out=tmp_path / "three", **approach, **options)
    base, two_tasks, three_tasks = map(deftly.load, (reach_run, tmp_path / "two", tmp_path / "three"))
    assert compute_action_error(three_tasks, task="go to it") == pytest.approx(compute_action_error(base), abs=1e-7)
    retreat_error = compute_action_error(three_tasks, -1, task="run away from it")
    assert retreat_error == pytest.approx(compute_action_error(two_tasks, -1, task="run away from it"))
    assert retreat_error < 0.25 * compute_action_error(base, -1)
    exported = deftly.load(deftly.export(tmp_path / "three", tmp_path / "three.onnx").path)  # with no text encoder
    assert compute_action_error(exported, 0.3, task="creep up slowly") < 0.3 * compute_action_error(base, 0.3)
    with pytest.raises(deftly.InputError, match="only new instructions"):
        deftly.finetune(tmp_path / "three", out=tmp_path / "four", **retreat | {"instruction": "go to it"})


def test_full_finetuning_learns_constant_dimensions_and_extends_the_guard_limits(tmp_path):
    x_only = [
        {key: values * [1, 0, 1, 0][: values.shape[1]] for key, values in episode.items()}
        for episode in generate_reach_episodes()
    ]
    deftly.train(x_only, tmp_path / "line", **TINY_OPTIONS | {"steps": 150})
    options = {"steps": 300, "batch_size": 128, "learning_rate": 3e-3}
    deftly.finetune(tmp_path / "line", data=generate_reach_episodes(30, seed=1), out=tmp_path / "plane", **options)
    line, plane = (deftly.load(tmp_path / name) for name in ("line", "plane"))
    assert compute_action_error(plane) < 0.25 * compute_action_error(line)
    assert plane.dataset_statistics().high[1] > 0.5 > line.dataset_statistics().high[1]
    with pytest.raises(deftly.InputError, match="do not fit"):
        deftly.finetune(tmp_path / "line", data=generate_bimodal_episodes(), out=tmp_path / "other")


@pytest.mark.slow
def test_one_step_student_moves_to_the_new_modes_without_averaging_them(tmp_path_factory, tmp_path):
    student = train_bimodal_student(tmp_path_factory.getbasetemp())
    modes = (-0.5, 0.5)
    assert measure_mode_frequencies(deftly.load(student), modes).sum() < 0.05
    deftly.finetune(student, data=generate_bimodal_episodes(*modes), out=tmp_path, batch_size=128, steps=200)
    assert deftly.configure(tmp_path)["sampling_steps"] == 1
    frequencies = measure_mode_frequencies(deftly.load(tmp_path), modes)
    assert frequencies.sum() > 0.9
    # With 4 candidates, the loss is lowest at frequencies proportional to the cube roots of the data's 0.7 and 0.3.
    assert frequencies == pytest.approx([0.57, 0.43], abs=0.08)


def test_hierarchy_moves_to_the_new_demonstrations(tmp_path):
    options = {"hierarchy": "keyposes", "subgoal": ["state[0:2]"], "steps": 150}
    deftly.train(generate_reach_episodes(), tmp_path / "base", **TINY_OPTIONS | options)
    data = generate_scaled_episodes(-1)
    deftly.finetune(tmp_path / "base", data=data, out=tmp_path / "tuned", steps=200, batch_size=32)
    base, tuned = (deftly.load(tmp_path / name) for name in ("base", "tuned"))
    assert compute_action_error(tuned, -1) < 0.25 * compute_action_error(base, -1)
