import json
import math
import shutil

import numpy as np
import pytest

import deftly
import scenes
from browser import render_page_text
from deftly.algorithms.online_rl.config import METHODS
from deftly.envs.task import Task
from deftly.training.callbacks import Callback
from delayed_reward import DELAYED_REWARD_ENV, POLICY_OPTIONS, generate_demonstrations, measure_success_rate
from shared_runs import UNBIASED_SAMPLING
from toy_simulator import SpotLocalization
from toys import REACH_ENV

TRAINING_OPTIONS = POLICY_OPTIONS | {"depth": 1, "sampling_steps": 2, "learning_rate": 1e-2} | UNBIASED_SAMPLING
ROUND_COUNTS = {"dsrl": 5, "rwr": 5, "dppo": 16}


@pytest.fixture(scope="module")
def cloned_run(tmp_path_factory):
    """A behavior-cloning run, which rarely earns the delayed reward."""
    path = tmp_path_factory.mktemp("runs") / "cloned"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("deftly.policies.config.DiffusionPolicyConfig.is_compilable", False)
        patch.setattr("deftly.evaluation.report.write_report", lambda run: None)
        deftly.train(generate_demonstrations(), path, **TRAINING_OPTIONS, batch_size=128, steps=200)
    return path


@pytest.fixture
def short_warmup(monkeypatch):
    """DSRL trains its actor from the second round, so that two rounds are enough."""
    monkeypatch.setattr("deftly.algorithms.online_rl.dsrl.WARMUP_ROUNDS", 1)


def finetune_policy(source, output_directory, method="dsrl", **options):
    defaults = {"workers": 1, "check_episodes": 100, "batch_size": 64, "learning_rate": 1e-2}
    defaults |= {"method": method, "rounds": ROUND_COUNTS[method]}
    return deftly.finetune(source, DELAYED_REWARD_ENV, output_directory, **defaults | options)


def assert_improved(result):
    assert result.improved
    assert result.successes_before < 30 < 85 < result.successes_after
    assert measure_success_rate(deftly.load(result.run, compiled=False)) > 0.85


def read_weights(run):
    return (run / "weights.safetensors").read_bytes()


class InterruptAtStep(Callback):
    """Forces a checkpoint one step earlier, so that the resumed run does not depend on timing."""

    def __init__(self, step):
        self.step = step

    def on_step_start(self, trainer):
        trainer.checkpoint_seconds = 0 if trainer.step == self.step - 1 else math.inf
        if trainer.step == self.step:
            raise KeyboardInterrupt


@pytest.mark.parametrize("method", METHODS)
def test_method_earns_the_delayed_reward_across_an_interruption(method, cloned_run, tmp_path, quickly):
    initial_weights = read_weights(cloned_run)
    interrupt = InterruptAtStep(3 * METHODS[method].updates_per_round)
    with pytest.raises(KeyboardInterrupt):
        finetune_policy(cloned_run, tmp_path, method, callbacks=[interrupt])
    with pytest.raises(deftly.InputError, match="has not finished"):
        deftly.load(tmp_path)
    result = finetune_policy(cloned_run, tmp_path, method)
    assert_improved(result)
    assert finetune_policy(cloned_run, tmp_path, method) == result
    assert read_weights(cloned_run) == initial_weights
    assert not (tmp_path / "online_training").exists()


def test_zero_discount_misses_the_delayed_reward_and_the_initial_policy_is_kept(cloned_run, tmp_path, quickly):
    result = finetune_policy(cloned_run, tmp_path, "dppo", discount=0, rounds=5)
    assert not result.improved
    assert result.successes_after < result.successes_before
    assert read_weights(tmp_path) == read_weights(cloned_run)
    kept, initial = (json.loads((run / "run.json").read_text())["model"] for run in (tmp_path, cloned_run))
    assert kept["policy"] == initial["policy"]
    assert "not clearly better" in kept["notes"][-1]


def test_dsrl_improves_a_best_of_n_policy(tmp_path, quickly, short_warmup):
    """Trained with a discount of 0, its critic prefers the immediate reward, which steering must overcome."""
    source = tmp_path / "idql"
    options = TRAINING_OPTIONS | {"discount": 0, "candidates": 2, "batch_size": 64, "steps": 60}
    deftly.train(generate_demonstrations(), source, recipe="idql", **options)
    result = finetune_policy(source, tmp_path / "tuned", rounds=2, episodes=150)
    shutil.rmtree(source)
    assert_improved(result)
    assert deftly.load(result.run, compiled=False).spec.noise_shape(1) == (2, 1, 1, 1)


def test_dsrl_improves_an_onnx_file_and_the_run_is_self_contained_and_exports(
    cloned_run, tmp_path, monkeypatch, quickly, short_warmup
):
    monkeypatch.setattr("deftly.policies.external_configs.ExportedPolicyConfig.is_compilable", False)
    source = tmp_path / "cloned.onnx"
    deftly.export(cloned_run, source)
    result = finetune_policy(source, tmp_path / "tuned", rounds=2, episodes=150)
    source.unlink()
    assert_improved(result)

    policy = deftly.load(result.run, compiled=False)
    deftly.export(result.run, tmp_path / "tuned.onnx")
    rng = np.random.default_rng(0)
    history = {"state": np.concatenate([episode["state"] for episode in generate_demonstrations(10)])[:, None]}
    noise = rng.normal(size=policy.spec.noise_shape(30))
    expected = policy.predict(history, noise)
    shutil.rmtree(result.run)
    exported = deftly.load(tmp_path / "tuned.onnx")
    np.testing.assert_allclose(exported.predict(history, noise), expected, atol=1e-4)
    assert measure_success_rate(exported) > 0.85


@pytest.mark.slow
def test_image_policy_is_finetuned_in_worker_processes(tmp_path, quickly, short_warmup):
    episodes = scenes.generate_episodes({"image": scenes.render_image}, 8)
    deftly.train(episodes, tmp_path / "run", obs="image", steps=2, **scenes.TRAINING_OPTIONS)
    options = {"rounds": 2, "episodes": 4, "check_episodes": 2, "batch_size": 4, "workers": 2}
    task = Task("spot_localization", SpotLocalization)
    result = deftly.finetune(tmp_path / "run", task, tmp_path / "tuned", **options)
    assert result.ticks == 8
    assert result.successes_after is None


def test_time_limit_stops_training_and_the_report_is_written(cloned_run, tmp_path, skip_compilation):
    result = finetune_policy(cloned_run, tmp_path, "rwr", minutes=0)
    assert result.rounds == 1
    assert "Fine-tuning" in render_page_text(tmp_path / "report.html")


def test_instruction_is_passed_to_the_policy(cloned_run, tmp_path):
    with pytest.raises(deftly.InputError, match="takes no instruction"):
        finetune_policy(cloned_run, tmp_path / "tuned", instruction="move right")


def test_invalid_environment_or_output_directory_is_rejected_before_writing(cloned_run, tmp_path):
    cases = [(REACH_ENV, tmp_path / "tuned", "do not fit"), (DELAYED_REWARD_ENV, cloned_run / "tuned", "is inside")]
    for env, output_directory, message in cases:
        with pytest.raises(deftly.InputError, match=message):
            deftly.finetune(cloned_run, env, output_directory)
        assert not output_directory.exists()
