"""Evaluation of exported files and LeRobot checkpoints."""

import json
from dataclasses import asdict, replace

import onnx
import pytest

import deftly
from deftly.cli.main import run
from deftly.envs.registry import find_task
from deftly.envs.rollout import get_episode_seeds
from deftly.errors import InputError
from deftly.inference.export_metadata import DATA_KEY
from toys import REACH_ENV, TINY_OPTIONS, generate_reach_episodes

HELD_OUT_EPISODES = generate_reach_episodes(2, seed=7)


@pytest.fixture(scope="module")
def training_episodes():
    """The last episode starts at the first initial state of an evaluation."""
    with find_task(REACH_ENV).make_env() as env:
        initial_state = env.reset(seed=get_episode_seeds("evaluate", 0, 1)[0])[0]["state"]
    episodes = generate_reach_episodes(30)
    episodes[-1]["state"][0] = initial_state
    return episodes


@pytest.fixture(scope="module")
def sliced_paths(training_episodes, tmp_path_factory):
    """A run whose inputs are renamed slices, in another order than the state's, and its export."""
    directory = tmp_path_factory.mktemp("sliced")
    options = TINY_OPTIONS | {"steps": 150, "sampling_steps": 1, "rate": 20, "holdout": 0, "action_kinds": "position"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("deftly.evaluation.report.write_report", lambda run: None)
        patch.setattr("deftly.policies.config.DiffusionPolicyConfig.is_compilable", False)
        deftly.train(training_episodes, directory / "run", obs=["target=state[2:4]", "agent_pos=state[0:2]"], **options)
    return directory / "run", deftly.export(directory / "run", directory / "policy.onnx").path


def approximate_floats(value):
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(approximate_floats, value))
    return pytest.approx(value, rel=1e-3, abs=1e-5) if isinstance(value, float) else value


def assert_results_match(actual, expected, **ignored_fields):
    assert asdict(replace(actual, **ignored_fields)) == approximate_floats(asdict(replace(expected, **ignored_fields)))


def test_run_and_export_give_same_simulator_result(sliced_paths, skip_compilation):
    run_path, export_path = sliced_paths
    expected = deftly.evaluate(run_path, REACH_ENV, episodes=20, workers=1, report=False)
    actual = deftly.evaluate(export_path, REACH_ENV, episodes=20, workers=2)
    assert expected.successes > 0
    assert expected.starts_seen_in_training == 1
    assert actual.options == {"n_executed": expected.options["n_executed"]}
    assert_results_match(actual, expected, latency_ms={}, options={})


@pytest.mark.parametrize("held_out", [True, False])
def test_run_and_export_give_same_data_result(sliced_paths, training_episodes, held_out, skip_compilation):
    run_path, export_path = sliced_paths
    episodes = training_episodes[:2] + HELD_OUT_EPISODES * held_out
    expected = deftly.evaluate_on_data(run_path, episodes, report=False)
    assert (expected.held_out, expected.episode_indices) == (held_out, (2, 3) if held_out else (0, 1))
    assert_results_match(deftly.evaluate_on_data(export_path, episodes), expected, options={})


def test_export_rejects_other_sampling_options(reach_file):
    for options in ({"sampling_steps": 1}, {"precision": "int8"}):
        with pytest.raises(InputError, match="Export it again"):
            deftly.evaluate(reach_file, REACH_ENV, **options)


def assert_training_data_is_unknown(policy_path, env, data_path, capfd):
    def run_eval(*arguments):
        assert run(["eval", str(policy_path), *map(str, arguments)]) == 0
        return " ".join(capfd.readouterr().out.split())

    simulator_output = run_eval("--env", env, "--episodes", 1, "--workers", 1)
    assert "Starts seen in training unknown" in simulator_output
    data_output = run_eval("--data", data_path)
    assert "may be from the training set" in data_output
    assert "held out" not in data_output
    assert "Report" not in simulator_output + data_output
    result = json.loads(run_eval("--data", data_path, "--json"))
    assert (result["held_out"], result["report"]) == (None, None)


def test_export_without_data_metadata_does_not_claim_held_out_episodes(reach_file, tmp_path, capfd):
    model = onnx.load(reach_file)
    onnx.helper.set_model_props(
        model, {entry.key: entry.value for entry in model.metadata_props if entry.key != DATA_KEY}
    )
    onnx.save(model, tmp_path / "policy.onnx")
    deftly.convert(HELD_OUT_EPISODES, tmp_path / "data", rate=20)
    assert_training_data_is_unknown(tmp_path / "policy.onnx", REACH_ENV, tmp_path / "data", capfd)


@pytest.mark.realdata
def test_lerobot_checkpoint_does_not_claim_held_out_episodes(demos_directory, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("deftly.policies.external_configs.MAX_COMPILED_STEPS", 0)
    monkeypatch.setattr("deftly.evaluation.simulated.measure_chunk_latency", lambda *_: {"p50": 1.0, "p99": 1.0})
    episode = deftly.open_dataset(demos_directory / "pusht.zarr")[0]
    states = episode["state"][:20]
    observations = {"observation.state": states[:, :2], "observation.environment_state": states[:, 2:]}
    deftly.convert([observations | {"action": episode["action"][:20]}], tmp_path / "data", rate=10)
    checkpoint = demos_directory.parent / "checkpoints/lerobot_diffusion"
    assert_training_data_is_unknown(checkpoint, "pusht", tmp_path / "data", capfd)
