"""LeRobot's checkpoints, and the plugin."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import diffusers
import numpy as np
import pytest
import safetensors.numpy
import torch

import deftly
import scenes
from deftly.diffusion.guides import clip_estimate
from deftly.diffusion.parameterizations import Parameterization
from deftly.diffusion.samplers import DDIM
from deftly.diffusion.schedules import VariancePreserving
from deftly.diffusion.solver import Solver
from deftly.errors import InputError
from deftly.geometry.spaces import Euclidean

ROOT = Path(__file__).parents[2]
STATE = "observation.state"


def compute_max_error(policy, directory):
    golden = dict(np.load(directory / "golden.npz"))
    return np.abs(policy.predict(golden, golden["noise"]) - golden["action"]).max()


@pytest.fixture
def checkpoint(demos_directory, tmp_path):
    return shutil.copytree(
        demos_directory.parent / "checkpoints/lerobot_diffusion", tmp_path / "model", copy_function=shutil.copyfile
    )


def test_clipping_matches_diffusers_ddim():
    def predict_noise(x, step):
        return torch.sin(x + step / 30)

    scheduler = diffusers.DDIMScheduler(100, beta_schedule="squaredcos_cap_v2", clip_sample=True)
    scheduler.set_timesteps(10)
    noise = torch.randn(50, 4, 2, generator=torch.Generator().manual_seed(0))
    expected = noise
    for step in scheduler.timesteps:
        expected = scheduler.step(predict_noise(expected, step), step, expected).prev_sample
    process = VariancePreserving.cosine(100)
    solver = Solver(
        Euclidean(2), DDIM(), process.get_levels(torch.cat([scheduler.timesteps + 1, torch.zeros(1)]).double() / 100)
    )
    parameterization = Parameterization(process, "noise")

    def denoise(x, current_level, next_level):
        return parameterization.compute_estimate(x, predict_noise(x, 100 * current_level.t - 1), current_level)

    actual = solver.sample(clip_estimate(denoise, 1, True), noise)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.realdata
def test_loaded_and_exported_checkpoint_match_lerobot(checkpoint, tmp_path):
    assert compute_max_error(deftly.load(checkpoint), checkpoint) < 0.01
    deftly.export(checkpoint, tmp_path / "a.onnx", prefix=True, rate=10)
    assert compute_max_error(deftly.load(tmp_path / "a.onnx"), checkpoint) < 0.01
    state = {"observation.state": [200, 300], "observation.environment_state": [250, 250, 1]}
    with pytest.raises(InputError, match="--action-kinds"):
        deftly.Controller(deftly.load(tmp_path / "a.onnx"))
    controller = deftly.Controller(deftly.load(tmp_path / "a.onnx"), kinds="position")
    assert np.abs(controller.step(state) - [200, 300]).max() < 20


@pytest.mark.realdata
def test_legacy_checkpoint_formats_match_lerobot(checkpoint):
    statistics = safetensors.numpy.load_file(next(checkpoint.glob("*_normalizer_*")))
    for path in checkpoint.glob("policy_*"):
        path.unlink()
    with pytest.raises(InputError, match="no normalizing statistics"):
        deftly.load(checkpoint, compiled=False)
    weights = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    for bound in ("min", "max"):
        weights[f"normalize_inputs.buffer_observation_state.{bound}"] = statistics[f"observation.state.{bound}"]
        weights[f"unnormalize_outputs.buffer_action.{bound}"] = statistics[f"action.{bound}"]
    safetensors.numpy.save_file(weights, checkpoint / "model.safetensors")
    assert compute_max_error(deftly.load(checkpoint, compiled=False), checkpoint) < 0.01

    config = json.loads((checkpoint / "config.json").read_text())
    for side, key in (("input", "observation.state"), ("output", "action")):
        config[f"{side}_shapes"] = {name: feature["shape"] for name, feature in config.pop(f"{side}_features").items()}
        config[f"{side}_normalization_modes"] = {key: "min_max"}
    del config["type"], config["normalization_mapping"]
    (checkpoint / "config.json").write_text(json.dumps(config))
    assert compute_max_error(deftly.load(checkpoint, compiled=False), checkpoint) < 0.01
    (checkpoint / "config.json").write_text(json.dumps(config | {"use_film_scale_modulation": False}))
    with pytest.raises(InputError, match="do not fit"):
        deftly.load(checkpoint, compiled=False)


def test_error_names_an_unsupported_policy_type(tmp_path):
    (tmp_path / "config.json").write_text('{"type": "act"}')
    with pytest.raises(InputError, match="type 'act'"):
        deftly.load(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"noise_scheduler_type": "DDPM", "resize_shape": [80, 72], "crop_ratio": 0.9},
        {"use_group_norm": True, "crop_shape": [83, 84], "use_separate_rgb_encoder_per_camera": False}
        | {"prediction_type": "sample", "beta_schedule": "linear", "use_film_scale_modulation": False}
        | {"kernel_size": 3, "n_groups": 4, "num_inference_steps": 7},
    ],
)
@pytest.mark.slow
def test_image_checkpoints_match_lerobot(lerobot_python, tmp_path, options):
    arguments = ["make", tmp_path, "2", json.dumps(options | {"down_dims": [16, 32]})]
    subprocess.run([lerobot_python, ROOT / "benchmarks/lerobot_env/diffusion_checkpoint.py", *arguments], check=True)
    for path in (tmp_path, deftly.export(tmp_path, tmp_path / "a.onnx").path):
        assert compute_max_error(deftly.load(path, compiled=path != tmp_path), tmp_path) < 0.01

    cameras = [f"observation.images.c{index}" for index in range(2)]
    pipeline = json.loads((tmp_path / "policy_preprocessor.json").read_text())
    pipeline["steps"][0]["config"]["rename_map"] = {cameras[0]: cameras[1], cameras[1]: cameras[0], "joints": STATE}
    (tmp_path / "policy_preprocessor.json").write_text(json.dumps(pipeline))
    golden = np.load(tmp_path / "golden.npz")
    renamed = {cameras[0]: golden[cameras[1]], cameras[1]: golden[cameras[0]], "joints": golden[STATE]}
    actions = deftly.load(tmp_path, compiled=False).predict(renamed, golden["noise"])
    np.testing.assert_allclose(actions, golden["action"], atol=0.01)

    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"use_relative_actions": True}))
    with pytest.raises(InputError, match="sets use_relative_actions"):
        deftly.load(tmp_path, compiled=False)


def test_lerobot_rollout_drives_a_robot_through_the_plugin(lerobot_python, tmp_path):
    """LeRobot records the dataset. The robot lists its joints in another order, and the loop runs at twice the rate."""
    script = [lerobot_python, ROOT / "benchmarks/lerobot_env/ideal_robot.py"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([*script, "record", tmp_path / "data"], check=True, env=environment)
    deftly.train(
        tmp_path / "data", tmp_path / "run", **scenes.TRAINING_OPTIONS | {"horizon": 8, "n_executed": 4}, steps=20
    )
    limits = deftly.export(tmp_path / "run", tmp_path / "a.onnx", prefix=True).limits
    assert [dim.kind for dim in limits] == ["position"] * 6
    subprocess.run(
        [lerobot_python, "-m", "lerobot_policy_deftly", tmp_path / "a.onnx", tmp_path / "policy"], check=True
    )

    def run_rollout(*options):
        command = [*script, "rollout", tmp_path / "log.json", f"--policy.path={tmp_path}/policy", "--fps=60", *options]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True).stdout
        return output, json.loads((tmp_path / "log.json").read_text())

    output, log = run_rollout("--duration=3", "--policy.speed_scale=0.5")
    assert "Per second" in output
    commands = np.array([[entry[dim.name] for dim in limits] for entry in log])
    assert 10 < len(commands) - 1 <= 30 * (log[-1]["time"] - log[1]["time"]) + 3
    assert (np.abs(np.diff(commands, axis=0)) <= [0.5 * dim.max_step + 1e-4 for dim in limits]).all()
    assert ((commands >= [dim.low - 1e-3 for dim in limits]) & (commands <= [dim.high + 1e-3 for dim in limits])).all()
    output, log = run_rollout("--duration=3", "--policy.dry_run=true")
    assert "First move" in output
    assert log == []
