"""Training in several processes, and on GPUs."""

import socket
import time

import numpy as np
import pytest
import torch

import deftly
import scenes
from cli_process import format_flags, start_command, wait_for_exit_code
from deftly.devices import get_accelerator
from deftly.errors import InputError
from deftly.files import read_json
from deftly.inference.engine import PolicyEngine
from deftly.runs.directory import RunDirectory
from scenes import TRAINING_OPTIONS

SENSORS = {"camera": scenes.render_image, "points": scenes.render_point_cloud, "state": lambda position: position[:1]}
OPTIONS = TRAINING_OPTIONS | {"steps": 60, "precision": "float32", "condition_dropout": 0.1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "spots"
    deftly.convert(scenes.generate_episodes(SENSORS, 12), path, rate=10)
    return path


def build_arguments(data, output_directory):
    return ["train", data, "--out", output_directory, "--json", "--obs", *SENSORS, *format_flags(OPTIONS)]


@pytest.fixture(scope="module")
def single_process_run(data, tmp_path_factory):
    run = RunDirectory(tmp_path_factory.mktemp("single"))
    environment = {"DEFTLY_CACHE": str(tmp_path_factory.mktemp("cache"))}
    assert wait_for_exit_code(start_command(build_arguments(data, run.path), environment=environment)) == 0
    return run


def launch_ranks(data, directory):
    """Start two ranks as torchrun does, each with its own output directory, as on machines that share no disk."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "ACCELERATE_USE_CPU": "1",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
    }
    return [
        start_command(
            [*build_arguments(data, directory / rank), "--checkpoint-seconds", "0"],
            environment=environment | {"RANK": rank, "LOCAL_RANK": rank},
            stdout_path=directory / f"{rank}.out",
        )
        for rank in "01"
    ]


def read_losses(run):
    return [row["loss"] for row in read_json(run.metrics)["history"]]


@pytest.mark.slow
def test_two_ranks_resume_after_a_kill_and_match_the_losses_of_one_process(data, single_process_run, tmp_path):
    run = RunDirectory(tmp_path / "0")
    main_process, other_process = launch_ranks(data, tmp_path)
    while not run.checkpoint.exists() and main_process.is_alive():
        time.sleep(0.01)
    time.sleep(0.1)
    other_process.kill()
    assert wait_for_exit_code(main_process) not in (0, None)
    assert not run.is_finished

    assert list(map(wait_for_exit_code, launch_ranks(data, tmp_path))) == [0, 0]
    assert ['"steps": 60' in (tmp_path / f"{rank}.out").read_text() for rank in "01"] == [True, False]
    assert not (tmp_path / "1").exists()
    np.testing.assert_allclose(read_losses(run), read_losses(single_process_run), rtol=1e-3)


def test_sampling_has_no_graph_break_and_tensors_follow_the_device(data, single_process_run):
    """These are the requirements of torch.compile and CUDA graphs that can be checked on a CPU."""
    model = deftly.load_model(single_process_run.path, sampler="euler")
    batch = deftly.WindowDataset(data, model).sample_batch(4, torch.Generator())
    engine = PolicyEngine(model)
    arrays = scenes.build_history(SENSORS, scenes.sample_positions(2, 1))
    arrays["noise"] = np.ones(model.spec.noise_shape(2), np.float32)
    inputs = tuple(torch.from_numpy(arrays[name]) for name in engine.input_names)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(engine, fullgraph=True, backend="eager")(inputs), engine(inputs))
    assert engine.to("meta")(tuple(tensor.to("meta") for tensor in inputs))[1].shape == (2, 2, 2)
    assert model.compute_loss({key: tensor.to("meta") for key, tensor in batch.items()}, torch.Generator()).is_meta
    with pytest.raises(InputError, match="no device 'tpu'"):
        deftly.load(single_process_run.path, device="tpu")


@pytest.mark.gpu
def test_gpu_and_cpu_predictions_match(tmp_path):
    deftly.train(scenes.generate_episodes(SENSORS), tmp_path, **TRAINING_OPTIONS, obs=list(SENSORS), steps=300)
    cpu_policy = deftly.load(tmp_path)
    gpu_policy = deftly.load(tmp_path, device=get_accelerator())
    assert scenes.compute_rmse(cpu_policy, SENSORS) < 0.2
    noise = np.ones(cpu_policy.spec.noise_shape(1))
    for seed in range(4):  # the first calls record the CUDA graph, and the later ones replay it
        history = scenes.build_history(SENSORS, scenes.sample_positions(1, seed))
        np.testing.assert_allclose(gpu_policy.predict(history, noise), cpu_policy.predict(history, noise), atol=0.01)
