import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import deftly
from deftly.errors import InputError, NonFiniteError
from toys import TINY_OPTIONS, generate_reach_episodes

STATE = np.array([0.1, 0.2, 0.5, -0.5])


def test_act_records_every_frame_and_samples_once_per_chunk(reach_run):
    policy = deftly.load(reach_run, seed=1, guard=False)
    reference = deftly.load(reach_run, seed=1)
    states = np.random.default_rng(0).uniform(-1, 1, (8, 4))
    buffer = np.zeros(4, np.float32)
    actions = []
    for state in states:
        buffer[:] = state  # drivers reuse their buffers
        actions.append(policy.act({"state": buffer, "unrelated": "ignored"}))
    expected = [reference.predict({"state": states[None, frames]})[0] for frames in ([0, 0], [3, 4])]
    assert np.array_equal(actions, np.concatenate(expected))
    policy.reset(seed=1)
    assert np.array_equal(policy.act({"state": states[0]}), actions[0])


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"joints": STATE}, "'state' is missing"),
        (STATE, "'state' is missing"),
        ({"state": STATE[:1]}, r"'state' has shape \(1,\).*\(4,\)"),
        ({"state": STATE[None]}, r"'state' has shape \(1, 4\)"),
        ({"state": [0, np.nan, 0, 0]}, r"'state' is not finite: nan at index \[1\]"),
        ({"state": [0, 0, np.inf, 0]}, "'state' is not finite"),
        ({"state": "left"}, "'state' is not an array"),
    ],
)
def test_invalid_observation_raises_at_every_step_and_changes_no_state(reach_run, observation, message):
    policy = deftly.load(reach_run, seed=0)
    reference = deftly.load(reach_run, seed=0)
    for _ in range(6):
        with pytest.raises(InputError, match=message):
            policy.act(observation)
        assert np.array_equal(policy.act({"state": STATE}), reference.act({"state": STATE}))


def test_predict_validates_the_history_and_the_noise(reach_run):
    policy = deftly.load(reach_run)
    with pytest.raises(InputError, match=r"'state' has shape \(3, 4\).*\(B, 2, 4\)"):
        policy.predict({"state": np.zeros((3, 4))})
    with pytest.raises(InputError, match=r"'noise' has shape.*\(3, 8, 2\)"):
        policy.predict({"state": np.zeros((3, 2, 4))}, np.zeros((1, 8, 2)))


def test_sampler_and_grid_can_change_after_training(reach_run):
    history = {"state": np.random.default_rng(0).uniform(-1, 1, (5, 2, 4))}
    expected = deftly.load(reach_run, compiled=False, seed=0, sampling_steps=50).predict(history)
    policy = deftly.load(reach_run, compiled=False, seed=0, sampler="dpm++", sampling_steps=5, grid="karras")
    assert policy.predict(history) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("compiled", "value"), [(True, np.nan), (True, np.inf), (False, np.inf)])
def test_non_finite_weights_raise_despite_clamping_and_a_stored_graph(reach_run, tmp_path, compiled, value):
    run = shutil.copytree(reach_run, tmp_path / "run")
    weights = safetensors.numpy.load_file(run / "weights.safetensors")
    weights["action_transform.normalizer.mean"] = np.full_like(weights["action_transform.normalizer.mean"], value)
    safetensors.numpy.save_file(weights, run / "weights.safetensors")
    with pytest.raises(NonFiniteError):
        deftly.load(run, compiled=compiled).act({"state": STATE})


def test_error_names_corrupt_weights_and_an_unknown_format(reach_run, tmp_path):
    run = shutil.copytree(reach_run, tmp_path / "run")
    (run / "weights.safetensors").write_bytes(b"corrupt")
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        deftly.load(run)
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"version": 9}))
    with pytest.raises(InputError, match="version 9"):
        deftly.load(run)
    with pytest.raises(InputError, match="not a deftly run"):
        deftly.load(tmp_path)


def test_spec_has_the_rate_and_the_action_dimensions(reach_run):
    spec = deftly.load(reach_run).spec
    assert spec.rate == 20
    assert [(dim.name, dim.unit, dim.kind) for dim in spec.actions] == [
        ("action[0]", "m", "position"),
        ("action[1]", "m", "position"),
    ]


def test_policy_observes_renamed_slices(tmp_path):
    options = TINY_OPTIONS | {"obs": ["tip.pos=state[0:2]", "goal/x=state[2]"], "action": "action[1]"}
    deftly.train(generate_reach_episodes(5), tmp_path, **options | {"depth": 1, "sampling_steps": 1})
    assert deftly.load(tmp_path).act({"tip.pos": [0, 0], "goal/x": 0.5}).shape == (1,)


def test_load_and_act_do_not_import_torch(reach_run):
    program = f"import deftly, sys; deftly.load({str(reach_run)!r}, n_executed=2).act({{'state': [0, 0, 0, 0]}})"
    subprocess.run([sys.executable, "-c", program + "; assert 'torch' not in sys.modules"], check=True)


def test_missing_dataset_statistics_are_recomputed_from_the_data(tmp_path, quickly):
    run = tmp_path / "run"
    deftly.convert(generate_reach_episodes(10), tmp_path / "data", rate=20)
    deftly.train(tmp_path / "data", run, **TINY_OPTIONS | {"steps": 2})
    expected = deftly.load(run).dataset_statistics()
    (run / "dataset_statistics.json").unlink()
    assert deftly.load(run).dataset_statistics() == expected
    shutil.move(tmp_path / "data", tmp_path / "moved")
    with pytest.raises(InputError, match="Repeat its train command"):
        deftly.Guard(deftly.load(run))
    deftly.train(tmp_path / "moved", run, **TINY_OPTIONS | {"steps": 2})
    assert deftly.load(run).dataset_statistics() == expected
