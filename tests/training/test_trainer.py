"""Exact resume, protection of existing files, failure handling, and the optimizers."""

import itertools
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deftly
from cli_process import format_flags, start_command, wait_for_exit_code
from deftly import Trainer, TrainingConfig
from deftly.errors import InputError, NonFiniteError
from deftly.files import read_json
from deftly.runs.directory import RunDirectory
from deftly.training.optimizers import Muon
from deftly.training.trainer import train_or_load_model
from toys import TINY_OPTIONS, generate_reach_episodes

OPTIONS = TINY_OPTIONS | {"steps": 120, "sampling_steps": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "reach"
    deftly.convert(generate_reach_episodes(10), path)
    return path


@pytest.fixture(scope="module")
def reference_run(data, tmp_path_factory):
    run = RunDirectory(tmp_path_factory.mktemp("reference"))
    deftly.train(data, run.path, **OPTIONS)
    return run


def build_arguments(data, run):
    return ["train", str(data), "--out", str(run.path), "--checkpoint-seconds", "0", *format_flags(OPTIONS)]


def snapshot_directory(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


def read_tensorboard_losses(run):
    events = EventAccumulator(str(run.events.parent)).Reload().Scalars("loss")
    return [(event.step, event.value) for event in events]


def test_run_killed_in_any_write_resumes_to_identical_weights(data, reference_run, tmp_path):
    run = RunDirectory(tmp_path / "run")
    arguments = build_arguments(data, run)

    def kill_in_write(suffix, count=1):
        assert wait_for_exit_code(start_command(arguments, kill_in_write=(suffix, count))) == -signal.SIGKILL

    kill_in_write("run.json")
    assert not run.manifest.exists()
    kill_in_write("state.safetensors")
    assert not run.checkpoint.exists()
    kill_in_write("state.safetensors", 20)
    checkpoint_time = run.checkpoint.stat().st_mtime_ns
    process = start_command(arguments)  # this one is killed at an arbitrary instruction
    while run.checkpoint.stat().st_mtime_ns == checkpoint_time and process.is_alive():
        time.sleep(0.01)
    time.sleep(0.1)
    process.kill()
    assert wait_for_exit_code(process) == -signal.SIGKILL
    with pytest.raises(InputError, match="not finished"):
        deftly.load(run.path)
    kill_in_write("weights.safetensors")
    assert run.metrics.exists()
    assert not run.is_finished
    kill_in_write(".onnx")
    assert run.is_finished

    deftly.train(data, run.path, **OPTIONS)
    assert run.weights.read_bytes() == reference_run.weights.read_bytes()
    assert read_tensorboard_losses(run) == read_tensorboard_losses(reference_run)
    assert {path.name for path in run.path.rglob("*")} == {path.name for path in reference_run.path.rglob("*")}


def test_tensorboard_reads_the_log(reference_run):
    history = read_json(reference_run.metrics)["history"]
    assert read_tensorboard_losses(reference_run) == [(row["step"], pytest.approx(row["loss"])) for row in history]
    assert history[-1]["loss"] < history[0]["loss"]


def test_repeating_a_finished_run_writes_nothing(data, reference_run):
    snapshot = snapshot_directory(reference_run.path)
    assert subprocess.run([sys.executable, "-m", "deftly", *build_arguments(data, reference_run)]).returncode == 0
    assert snapshot_directory(reference_run.path) == snapshot


def test_different_run_or_unrelated_directory_is_never_overwritten(data, reference_run, tmp_path):
    snapshots = [snapshot_directory(reference_run.path), snapshot_directory(data)]
    with pytest.raises(InputError, match="seed was 0, now 1"):
        deftly.train(data, reference_run.path, **OPTIONS, seed=1)
    with pytest.raises(InputError, match="digest was"):
        deftly.train(generate_reach_episodes(10, seed=1), reference_run.path, **OPTIONS)
    with pytest.raises(InputError, match="inside the dataset"):
        deftly.train(data, data / "run", **OPTIONS)
    assert [snapshot_directory(reference_run.path), snapshot_directory(data)] == snapshots
    (tmp_path / "thesis.tex").write_text("unrelated")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(InputError, match="not a deftly run"):
            deftly.train(data, path, **OPTIONS)


def test_locked_run_cannot_be_locked_again(tmp_path):
    with RunDirectory(tmp_path).lock("toy", {}, {}), pytest.raises(InputError, match="Another process"):
        RunDirectory(tmp_path).lock("toy", {}, {}).__enter__()


@pytest.mark.parametrize(("key", "value"), [("state", np.nan), ("action", -np.inf), ("state", 1e39)])
def test_non_finite_value_raises_with_its_location(tmp_path, key, value):
    episodes = generate_reach_episodes(5)
    episodes[3][key] = episodes[3][key].astype(np.float64)
    episodes[3][key][7, 1] = value
    with pytest.raises(InputError, match=f"'{key}', episode 3, frame 7: not finite .* in dimension 1"):
        deftly.train(episodes, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_divergence_stops_the_run_and_keeps_a_usable_checkpoint(data, tmp_path):
    with pytest.raises(NonFiniteError, match=r"diverged.*last good checkpoint"):
        deftly.train(data, tmp_path, **OPTIONS, learning_rate=1e4, checkpoint_seconds=0)
    assert not RunDirectory(tmp_path).is_finished
    assert np.isfinite(deftly.load(tmp_path, unfinished=True, compiled=False).act({"state": np.zeros(4)})).all()


class LinearRegression(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.zeros(1)})

    def compute_loss(self, batch, generator):
        return (self(batch["x"]) - 2 * batch["x"]).square().mean()


def sample_normal_batch(batch_size, generator):
    return {"x": torch.randn(batch_size, 1, generator=generator)}


def test_full_disk_leaves_the_previous_checkpoint_intact(tmp_path):
    config = TrainingConfig(steps=200, learning_rate=0.1, precision="float32")
    run = RunDirectory(tmp_path / "interrupted")
    uninterrupted_run = RunDirectory(tmp_path / "uninterrupted")
    call_counter = itertools.count()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoints = []

    def sample_batch_and_fill_disk(batch_size, generator):
        if next(call_counter) == 30:
            trainer._checkpoint_writer.wait_for_write()
            checkpoints.append(run.checkpoint.read_bytes())
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # writes fail partway, as on a full disk
        return sample_normal_batch(batch_size, generator)

    trainer = Trainer(LinearRegression(), sample_batch_and_fill_disk, run.path, config, checkpoint_seconds=0)
    try:
        with pytest.raises(OSError, match=r"state\.safetensors"):
            trainer.fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in run.checkpoint.parent.iterdir()] == checkpoints
    for path in (run.path, uninterrupted_run.path):
        Trainer(LinearRegression(), sample_normal_batch, path, config).fit()
    assert run.weights.read_bytes() == uninterrupted_run.weights.read_bytes()


@pytest.mark.parametrize("shape", [(64, 96), (96, 64)])
def test_muon_matches_torch(shape):
    actual, expected = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = [Muon([actual], 0.1, torch.bfloat16), torch.optim.Muon([expected], adjust_lr_fn="match_rms_adamw")]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        actual.grad = expected.grad = torch.randn(shape, generator=generator)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    assert (actual - expected).norm() < 0.03 * (expected - 1).norm()


class NormalizedRegression(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))

    def compute_loss(self, batch, generator):
        return (self(batch["x"]) - batch["x"]).square().mean()


def sample_offset_batch(batch_size, generator):
    return {"x": 7 + 2 * torch.randn(batch_size, 1, generator=generator)}


def test_buffers_that_training_updates_are_saved(tmp_path):
    model = NormalizedRegression()
    train_or_load_model(model, sample_offset_batch, TrainingConfig(100, 512), RunDirectory(tmp_path))
    assert (model[0].running_mean.item(), model[0].running_var.item()) == pytest.approx((7, 4), rel=0.05)


def test_training_needs_no_foreach_kernels(tmp_path, monkeypatch):
    """Apple GPUs have none for norms."""
    for name in ("_device_has_foreach_support", "_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    Trainer(NormalizedRegression(), sample_offset_batch, tmp_path, TrainingConfig(2, 4)).fit()
    assert RunDirectory(tmp_path).is_finished
