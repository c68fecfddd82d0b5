"""What a CUDA graph and torch.compile require of a training step, checked without a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import deftly
import scenes
from deftly import Trainer, TrainingConfig
from deftly.algorithms.train import create_training_job
from deftly.api import resolve_train_config
from deftly.errors import InputError
from deftly.randomness import GlobalGenerator
from deftly.training.replay import HostAccessCounter
from deftly.training.step import TrainingStep
from toys import generate_reach_episodes

META = torch.device("meta")
TINY = {"width": 16, "depth": 1, "batch_size": 8, "horizon": 4, "n_executed": 2, "precision": "float32"}
CAMERA = {"camera": scenes.render_image, "state": lambda position: position[:1]}
PROCESS_NAMES = ("flow2", "shortcut", "bridge", "iddpm", "smld", "edm", "regression")
ALGORITHM_NAMES = ("idql", "dql", "fql", "diffuser", "decision-diffuser")
CLOUD = {"points": scenes.render_point_cloud}


def generate_pose_episodes():
    rng = np.random.default_rng(0)
    poses = rng.normal(size=(4, 12, 15))
    poses[..., 3:7] /= np.linalg.norm(poses[..., 3:7], axis=-1, keepdims=True)
    return [{"state": pose, "action": pose[:, :7], "reward": pose[:, -1]} for pose in poses]


def generate_sensor_episodes(sensors):
    return lambda: scenes.generate_episodes(sensors, 4)


POSES = {"poses": ["state[0:7]:xyzw", "action[0:7]:xyzw"], "angles": ["state[7]"], "points": ["state[8:11]"]}
JOBS = {
    "state": (generate_reach_episodes, {}),
    "poses": (generate_pose_episodes, POSES | {"frame": "state[0:7]:xyzw", "offsets": ["state[0:3]", "state[8:11]"]}),
    "so3": (generate_pose_episodes, POSES | {"rotations": "so3"}),
    "camera": (generate_sensor_episodes(CAMERA), {"max_delay": 1}),
    "cnn": (generate_sensor_episodes(CAMERA), {"encoders": "cnn", "scene_augment": 0, "backbone": "transformer"}),
    "cloud": (generate_sensor_episodes(CLOUD), {"obs": ["points"], "backbone": "unet", "condition_dropout": 0.1}),
    **{name: (generate_reach_episodes, {"process": name}) for name in PROCESS_NAMES},
    **{name: (generate_pose_episodes, {"algorithm": name}) for name in ALGORITHM_NAMES},
}


def build_job(name):
    generate_episodes, options = JOBS[name]
    job = create_training_job(deftly.open_dataset(generate_episodes()), resolve_train_config(None, TINY | options))
    return *job.initialize_algorithm(job.policy), job.plan.config.training


def count_host_accesses(function, device):
    function()
    with HostAccessCounter(device) as counter:
        function()
    return dict(counter.counts)


def test_counter_finds_each_kind_of_host_access():
    x = torch.ones(3)
    for function in (x.sum().item, x.nonzero, lambda: x[x > 0], lambda: x[[0, 2]], lambda: x.new_tensor([1.0])):
        assert count_host_accesses(function, x.device)
    assert count_host_accesses(lambda: torch.rand(3).to(META), META)
    assert not count_host_accesses(lambda: torch.where(x > 0, x, 1).sum() * 2, x.device)


@pytest.mark.parametrize("name", JOBS)
def test_step_runs_on_a_device_without_the_host_and_its_loss_has_no_graph_break(name):
    algorithm, windows, config = build_job(name)
    batch = windows.sample_batch(4, torch.Generator())
    torch.compiler.reset()
    algorithm.compute_loss(batch, GlobalGenerator())
    torch.compile(algorithm.compute_loss, fullgraph=True, backend="eager")(batch, GlobalGenerator())
    context = SimpleNamespace(device=META, rank=0, world_size=1, average_tensors=lambda tensors: None)
    step = TrainingStep(algorithm.to(META), windows, config, context)
    step.optimizers.clear()  # fused AdamW has no meta kernel; the next test covers the optimizers
    if name in ALGORITHM_NAMES:  # whose batches are gathered on the host
        batches = [{key: tensor.to(META) for key, tensor in batch.items()}]
        assert count_host_accesses(lambda: step.update(batches), META) == {}
    else:
        assert count_host_accesses(lambda: step(0, 0.1), META) == {}


@pytest.mark.parametrize("name", ["state", "camera", "cloud"])
def test_trainer_reads_nothing_between_log_points(name, tmp_path):
    counter = HostAccessCounter(torch.device("cpu"))

    class CountAccesses(deftly.Callback):
        def on_step_start(self, trainer):
            trainer.should_stop = trainer.step == 9
            if trainer.step == 1:
                counter.__enter__()
            if trainer.should_stop:
                counter.__exit__(None, None, None)

    algorithm, windows, _ = build_job(name)
    Trainer(algorithm, windows, tmp_path, TrainingConfig(4000, 8), callbacks=[CountAccesses()], device="cpu").fit()
    assert not counter.counts


def test_resident_windows_equal_those_on_the_host():
    episodes = scenes.generate_episodes(CAMERA, 4)
    symmetry = "camera = flip_x(camera); action[0] = -action[0]"
    windows = deftly.WindowDataset(episodes, symmetries=[symmetry], n_obs=3, sensor_frames=2)
    indices = torch.arange(len(windows))
    torch.testing.assert_close(windows.to_device(torch.device("cpu")).get_batch(indices), windows.get_batch(indices))


class LinearRegression(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.zeros(1)})

    def compute_loss(self, batch, generator):
        return (self(batch["x"]) - 0.2 * batch["x"]).square().mean()


def sample_uniform_batch(batch_size, generator):
    return {"x": torch.rand(batch_size, 1, generator=generator)}


def test_accumulated_gradient_equals_that_of_the_whole_batch(tmp_path):
    gradients = []
    for count in (1, 4):
        model = LinearRegression()
        config = TrainingConfig(1, 8, precision="float32", gradient_accumulation=count)
        Trainer(model, sample_uniform_batch, tmp_path / str(count), config).fit()
        gradients.append(model.weight.grad)
    torch.testing.assert_close(*gradients)
    with pytest.raises(InputError, match="multiple of"):
        Trainer(model, sample_uniform_batch, tmp_path, TrainingConfig(1, 8, gradient_accumulation=3))


def test_out_of_memory_names_the_options_and_an_absent_device_is_refused(tmp_path):
    def raise_out_of_memory(batch_size, generator):
        raise torch.OutOfMemoryError

    with pytest.raises(InputError, match=r"--gradient-accumulation.*--batch-size"):
        Trainer(LinearRegression(), raise_out_of_memory, tmp_path, TrainingConfig(1, 8)).fit()
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        deftly.train(generate_reach_episodes(), tmp_path / "run", device="cuda:99")


@pytest.mark.gpu
@pytest.mark.parametrize("name", JOBS)
def test_replayed_steps_match_eager_ones(name, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("requires CUDA")
    losses = []
    for uses_graph in (True, False):
        algorithm, windows, _ = build_job(name)
        trainer = Trainer(algorithm, windows, tmp_path / str(uses_graph), TrainingConfig(20, 8, precision="float32"))
        replayed = trainer._take_step.update
        trainer._take_step.update = replayed if uses_graph else replayed.function
        trainer.fit()
        assert (replayed.graph is not None) == uses_graph
        losses.append([row["loss"] for row in trainer.progress.history])
    np.testing.assert_allclose(*losses, rtol=0.02)
