"""examples/plugin collects, trains, resumes, evaluates and exports through its entry point.

Only the subprocesses have the package on their path, so the test process shows what happens without it.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import deftly
import deftly.diffusion
import deftly_runtime
from deftly.cli.main import run

PLUGIN = Path(__file__).parents[1] / "examples/plugin"
OPTIONS = {
    "encoders": "batchnorm-cnn(channels=16)",
    "backbone": "attention-mixer(head_count=1)",
    "loss": "huber(delta=0.5)",
    "horizon": 4,
    "n_executed": 2,
    "sampling_steps": 2,
    "noise_samples": 2,
    "batch_size": 32,
}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in OPTIONS.items())
# Importing torch is slow, so one process does all that needs it, and the process that is killed is a fork of it.
SCRIPT = f"""
import os, shutil, signal
from unittest import mock
import numpy as np
import deftly
from deftly.cli.main import run

class KillAfterCheckpoint(deftly.Callback):
    def on_step_start(self, trainer):
        trainer.checkpoint_seconds = 0 if trainer.step == 6 else float("inf")
        if trainer.step == 9:
            os.kill(os.getpid(), signal.SIGKILL)

options = {OPTIONS!r}
mock.patch("deftly.evaluation.report.write_report").start()
with mock.patch("deftly.policies.config.DiffusionPolicyConfig.is_compilable", False):
    deftly.save_model(deftly.build_model("demos", **options), "untrained")
    untrained = deftly.evaluate("untrained", "beacon", episodes=20, workers=1, report=False)
    deftly.train("demos", "uninterrupted", steps=16, **options)
    if os.fork() == 0:
        deftly.train("demos", "resumed", steps=16, callbacks=[KillAfterCheckpoint()], **options)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
    shutil.copytree("resumed", "killed")
    assert run("train demos --out resumed --steps 16 {FLAGS}".split()) == 0

assert run("train demos --out trained --steps 300 {FLAGS}".split()) == 0
assert run("export trained --out beacon.onnx".split()) == 0
policy = deftly.load("trained", compiled=False)
images = np.stack([episode["camera"][:2] for episode in deftly.open_dataset("demos")[:5]])
noise = np.random.default_rng(0).standard_normal(policy.spec.noise_shape(5), np.float32)
actions = policy.predict(dict(camera=images), noise=noise)
np.savez("results.npz", images=images, noise=noise, actions=actions, untrained_success_rate=untrained.success_rate)
"""


def install_plugin(site_directory):
    """Write the package and the metadata of its pyproject.toml into `site_directory`, as an installer does."""
    project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
    shutil.copytree(PLUGIN / "src", site_directory)
    metadata_directory = site_directory / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    lines = []
    for group, entry_points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {module}" for name, module in entry_points.items())]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Demonstrations, the runs `untrained`, `uninterrupted`, `killed`, `resumed` and `trained`, and an export."""
    directory = tmp_path_factory.mktemp("plugin")
    install_plugin(directory / "site")
    python_path = os.pathsep.join(filter(None, [str(directory / "site"), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": python_path, "DEFTLY_CACHE": str(directory / "cache")}

    def run_python(*arguments):
        command = [sys.executable, *arguments]
        process = subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process

    collect_command = "collect beacon --obs camera --episodes 60 --workers 1 --out demos"
    collect_log = run_python("-X", "importtime", "-m", "deftly", *collect_command.split()).stderr
    training_log = run_python("-c", SCRIPT).stderr
    return SimpleNamespace(
        directory=directory,
        run_python=run_python,
        collect_log=collect_log,
        training_log=training_log,
        results=dict(np.load(directory / "results.npz")),
    )


def test_plugin_uses_only_exported_names():
    exported_names = {"deftly": deftly.__all__, "deftly.diffusion": deftly.diffusion.__all__}
    for path in PLUGIN.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Attribute(value=ast.Name(id="deftly")):
                    assert node.attr in exported_names["deftly"]
                case ast.ImportFrom(module=module) if module.partition(".")[0] == "deftly":
                    assert {alias.name for alias in node.names} <= set(exported_names[module])
                case ast.Import():
                    assert not any(alias.name.startswith("deftly.") for alias in node.names)


def test_collect_records_camera_without_importing_torch(workspace):
    dataset = deftly.open_dataset(workspace.directory / "demos")
    assert (len(dataset), dataset.rate, dataset[0]["camera"].shape[1:]) == (60, 10, (32, 32, 3))
    modules = {line.rpartition("|")[2].strip() for line in workspace.collect_log.splitlines()}
    assert "gymnasium" in modules
    assert "torch" not in modules


def test_killed_run_resumes_to_identical_weights_and_batchnorm_statistics(workspace):
    assert "Resuming from step 6." in workspace.training_log
    expected = load_file(workspace.directory / "uninterrupted/weights.safetensors")
    actual = load_file(workspace.directory / "resumed/weights.safetensors")
    np.testing.assert_equal(actual, expected)
    assert [value for key, value in actual.items() if key.endswith("num_batches_tracked")] == [16] * 3
    assert all(value.any() for key, value in actual.items() if key.endswith("running_mean"))


def test_trained_policy_beats_untrained_policy_in_plugin_environment(workspace):
    command = "eval trained --env beacon(tolerance=0.1) --episodes 40 --workers 1 --no-report --json"
    evaluation = json.loads(workspace.run_python("-m", "deftly", *command.split()).stdout)
    assert evaluation["env"] == "beacon(tolerance=0.1)"
    assert evaluation["success_rate"] >= 0.65
    assert workspace.results["untrained_success_rate"] <= 0.2


@pytest.mark.parametrize(("load", "name"), [(deftly_runtime.load, "beacon.onnx"), (deftly.load, "trained")])
def test_graph_gives_eager_actions_without_plugin(workspace, load, name):
    results = workspace.results
    policy = load(workspace.directory / name, guard=False)
    actions = policy.predict({"camera": results["images"]}, noise=results["noise"])
    np.testing.assert_allclose(actions, results["actions"], atol=1e-5)
    assert "deftly_example_plugin" not in sys.modules


@pytest.mark.parametrize(
    ("command", "component"),
    [
        (f"train demos --out killed --steps 16 {FLAGS}", "backbone 'attention-mixer'"),
        ("export trained --out missing.onnx", "encoder 'batchnorm-cnn'"),
        ("eval trained --env beacon(tolerance=0.1)", "env 'beacon'"),
    ],
    ids=["resume", "export", "eval"],
)
def test_missing_plugin_error_names_component_and_remedy(workspace, command, component, monkeypatch, capsys):
    monkeypatch.chdir(workspace.directory)
    assert run(command.split()) == 2
    message = capsys.readouterr().err
    assert component in message
    assert "plugin" in message
    assert "install" in message
