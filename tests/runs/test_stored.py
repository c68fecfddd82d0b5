"""What a release stored still opens. The scripts in tests/stored wrote the archives, with commit 45072e0."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import deftly
import deftly_runtime
from deftly.arranging.arranger import load_model
from deftly.cli.main import run as run_command
from deftly.errors import InputError
from deftly.grasping import Grasper
from deftly.grasping.completion import Completer
from deftly.planning import Planner
from deftly.runs.weight_migrations import migrate_weights
from panda import write_urdf
from toys import REACH_ENV, TINY_OPTIONS, generate_reach_episodes

STORED = Path(__file__).parents[1] / "stored"
with tarfile.open(STORED / "0.1.0.tar.xz") as archive:
    EXPECTED = [Path(name).stem for name in archive.getnames() if name.endswith(".npz") and "expected/" in name]
EXPORTS = [name for name in EXPECTED if name.endswith(".onnx")]
# Their sampler and their grid have been removed, so they act with the defaults.
DEFAULT_OPTIONS = {"adaptive": {"sampling_steps": 8}, "optimised-grid": {"sampling_steps": 2}}
RUNS = [*(name for name in EXPECTED if name not in (*EXPORTS, *DEFAULT_OPTIONS)), "steered"]
OPTIONS = {"width": 8, "depth": 1, "batch_size": 16, "steps": 12, "horizon": 4, "n_executed": 2, "holdout": 0}
OPTIONS |= {"sampling_steps": 2, "rate": 20}
BRIEF = {"steps": 12, "batch_size": 16, "precision": "float32"}
RESUMED_COMMANDS = {
    "keyposes": lambda base, out: deftly.train(
        generate_reach_episodes(12), out, hierarchy="keyposes", **OPTIONS | BRIEF
    ),
    "progressive": lambda base, out: deftly.distill(
        base, out, data=generate_reach_episodes(12), method="progressive", **BRIEF
    ),
    "full": lambda base, out: deftly.finetune(
        base, data=generate_reach_episodes(6, seed=1), out=out, method="full", **BRIEF
    ),
}
STATE = {"state": [0.1, 0.2, 0.5, 0.5]}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    for name in ("0.1.0.tar.xz", "0.1.0-wrappers.tar.xz"):
        with tarfile.open(STORED / name) as archive:
            archive.extractall(directory, filter="data")
    return directory


def assert_same_actions(policy, path):
    expected = dict(np.load(path))
    actions = policy.predict_horizon(expected, expected["noise"])
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_stored_run_gives_the_same_actions(stored, name):
    assert_same_actions(deftly.load(stored / "runs" / name, compiled=False), stored / f"expected/{name}.npz")


@pytest.mark.parametrize("name", DEFAULT_OPTIONS)
def test_run_with_removed_option_samples_with_the_default(stored, name):
    options = deftly.configure(stored / "runs" / name)
    assert options.items() >= ({"sampler": "dpm++", "grid": "uniform"} | DEFAULT_OPTIONS[name]).items()
    # It was trained exactly as this run was.
    reference = deftly.load(stored / "runs/guessed-kinds", compiled=False, **DEFAULT_OPTIONS[name])
    inputs = dict(np.load(stored / f"expected/{name}.npz"))
    actions = deftly.load(stored / "runs" / name, compiled=False).predict(inputs, inputs["noise"])
    np.testing.assert_allclose(actions, reference.predict(inputs, inputs["noise"]), atol=1e-5)


@pytest.mark.parametrize("name", RESUMED_COMMANDS)
def test_interrupted_run_of_another_algorithm_resumes(stored, name, tmp_path, quickly, capsys):
    run = shutil.copytree(stored / "unfinished" / name, tmp_path / "run")
    RESUMED_COMMANDS[name](stored / "runs/base", run)
    assert "Resuming from step 7" in capsys.readouterr().err
    expected = migrate_weights(load_file(stored / "finished" / name / "weights.safetensors"), {})
    actual = load_file(run / "weights.safetensors")
    assert actual.keys() == expected.keys()
    for key, weights in actual.items():
        np.testing.assert_allclose(weights, expected[key], atol=1e-4)


@pytest.mark.parametrize("name", ["idql", "adapter", "composed", "skills", "steered", "sensors"])
def test_configure_rewrites_the_manifest_as_version_2_and_keeps_the_actions(stored, name, tmp_path, skip_compilation):
    run = shutil.copytree(stored / "runs" / name, tmp_path / "run")
    deftly.configure(run, action_kinds=["position"])
    assert json.loads((run / "run.json").read_text())["version"] == 2
    assert_same_actions(deftly.load(run), stored / f"expected/{name}.npz")


def test_stored_run_can_be_fine_tuned_and_keeps_its_inferred_kinds_unknown(stored, tmp_path, quickly):
    options = {"rounds": 1, "episodes": 2, "check_episodes": 2, "batch_size": 8, "workers": 1}
    deftly.finetune(stored / "runs/guessed-kinds", REACH_ENV, tmp_path / "run", **options)
    assert [dim.kind for dim in deftly.load(tmp_path / "run").spec.actions] == ["unknown"] * 2


def test_stored_graph_is_used_without_tracing(stored, monkeypatch):
    monkeypatch.setattr("deftly.inference.graphs.trace_policy", None)
    for name in ("guessed-kinds", "distilled-declared-kinds"):
        assert_same_actions(deftly.load(stored / "runs" / name), stored / f"expected/{name}.npz")


@pytest.mark.parametrize("name", EXPORTS)
def test_stored_export_gives_the_same_actions(stored, name):
    policy = deftly_runtime.load(stored / "exports" / name, guard=False)
    assert_same_actions(policy, stored / f"expected/{name}.npz")
    assert policy.prepare_blending() == (name == "prefix.onnx")


def test_unfinished_run_resumes_to_the_weights_of_a_finished_one(stored, tmp_path, capsys):
    run = shutil.copytree(stored / "unfinished", tmp_path / "run", ignore=shutil.ignore_patterns(*RESUMED_COMMANDS))
    deftly.train(generate_reach_episodes(12), run, **OPTIONS)
    assert "Resuming from step 6" in capsys.readouterr().err
    expected = load_file(stored / "runs/guessed-kinds/weights.safetensors")
    expected = migrate_weights(expected, {})
    for name, weights in load_file(run / "weights.safetensors").items():
        np.testing.assert_allclose(weights, expected[name], atol=2e-3)  # it may have been trained in another precision


def test_stored_command_repeats_unless_its_data_has_changed(stored, tmp_path):
    run, dataset = (shutil.copytree(stored / name, tmp_path / name) for name in ("runs/camera", "dataset"))
    weights = (run / "weights.safetensors").read_bytes()
    deftly.train(dataset, run, **OPTIONS)
    assert (run / "weights.safetensors").read_bytes() == weights
    metadata = json.loads((dataset / "meta/deftly.json").read_text())
    metadata["actions"][0]["unit"] = "mm"
    (dataset / "meta/deftly.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=r"different run.*'mm'"):
        deftly.train(dataset, run, **OPTIONS)


@pytest.mark.parametrize("name", ["guessed-kinds", "distilled-guessed-kinds", "composed", "taught", "dsrl"])
def test_inferred_kinds_drive_no_robot(stored, name):
    policy = deftly.load(stored / "runs" / name, compiled=False)
    with pytest.raises(InputError, match="--action-kinds"):
        deftly.Controller(policy)


def test_declared_kinds_still_drive_and_inferred_ones_can_be_declared(stored, tmp_path):
    for name in ("declared-kinds", "distilled-declared-kinds"):
        assert deftly.Guard(deftly.load(stored / "runs" / name)).kinds == ["position"] * 2
    run = shutil.copytree(stored / "runs/guessed-kinds", tmp_path / "run")
    assert deftly.load(run).act(STATE).shape == (2,)
    assert run_command(["configure", str(run), "--action-kinds", "position", "velocity"]) == 0
    assert deftly.Guard(deftly.load(run)).kinds == ["position", "velocity"]
    assert_same_actions(deftly.load(run), stored / "expected/guessed-kinds.npz")
    deftly.train(generate_reach_episodes(12), run, **OPTIONS)


def test_kinds_that_the_dataset_declares_count_while_it_is_in_place(stored, tmp_path):
    assert deftly.Guard(deftly.load(stored / "runs/camera", compiled=False)).kinds == ["position"] * 2
    moved = shutil.copytree(stored / "runs/camera", tmp_path / "runs/camera")
    assert [dim.kind for dim in deftly.load(moved, compiled=False).spec.actions] == ["unknown"] * 2


def test_stored_export_acts_but_stops_no_motor_until_its_kinds_are_declared(stored):
    policy = deftly_runtime.load(stored / "exports/guessed.onnx")
    assert np.abs(policy.act(STATE) - STATE["state"][:2]).max() < 0.04
    for stop in (policy.hold, lambda: deftly.Controller(policy), lambda: deftly.Server(policy, port=0)):
        with pytest.raises(InputError, match="--action-kinds"):
            stop()
    assert deftly.Controller(policy, kinds="position", blend=False).step(STATE).shape == (2,)


def test_stored_policy_that_missed_a_wrap_drives_no_robot(stored):
    for source in ("runs/wrapping", "exports/wrapping.onnx"):
        with pytest.raises(InputError, match=r"jumps by a full turn.*Train again"):
            deftly.Controller(deftly.load(stored / source, compiled=source.endswith("onnx")), kinds="position")


def test_stored_dataset_and_trial_log_open_whole(stored):
    data, expected = deftly.open_dataset(stored / "dataset"), generate_reach_episodes(3)
    assert (data.rate, list(data.tasks), data.shapes["observation.images.top"]) == (20, ["go to it"] * 3, (32, 40, 3))
    assert data.action_dims() == [deftly.ActionDim(name, "m", "position") for name in "xy"]
    for episode, arrays in zip(data, expected, strict=True):
        assert len(episode["top"]) == 24
        for key, values in arrays.items():
            np.testing.assert_array_equal(episode[key], values)
    tally = deftly.Trials(stored / "trials.jsonl").summary()["arm"]
    assert (tally.successes, tally.episodes) == (2, 3)


@pytest.mark.parametrize(
    "name", ["grasper-flow", "grasper-energy", "grasper-latent", "completer", "arranger", "planner"]
)
def test_other_stored_models_load_every_weight(stored, name, tmp_path):
    run = stored / "models" / name
    model = {
        "grasper": lambda: Grasper.load(run).model,
        "completer": lambda: Completer.load(run).model,
        "arranger": lambda: load_model(run),
        "planner": lambda: Planner.load(run, write_urdf(tmp_path)).prior,
    }[name.partition("-")[0]]()
    for key, weights in load_file(run / "weights.safetensors").items():
        np.testing.assert_array_equal(model.state_dict()[key], weights)


def test_run_of_0_1_0_acts_as_it_did_and_its_command_still_repeats(tmp_path):
    run = shutil.copytree(STORED / "run-0.1.0", tmp_path / "run")
    chunk = deftly.load(run, compiled=False).predict(
        {"state": [[[0, 0, 0.5, 0], [0.1, 0, 0.5, 0]]]}, np.ones((1, 8, 2))
    )
    expected = [[0.11231, 0.04107], [0.1405, -0.03367], [0.09855, -0.00762], [0.23006, 0.09799]]
    np.testing.assert_allclose(chunk[0], expected, atol=2e-5)
    weights = (run / "weights.safetensors").read_bytes()
    deftly.train(generate_reach_episodes(), run, **TINY_OPTIONS | {"width": 8, "depth": 1}, rate=20, holdout=0)
    assert (run / "weights.safetensors").read_bytes() == weights
