"""The public torch interface: `WindowDataset`, `load_model`, `build_model`, `save_model`, `Trainer` and callbacks."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import deftly
import scenes
from toys import TINY_OPTIONS, generate_reach_episodes

pytestmark = pytest.mark.usefixtures("quickly")
EPISODE_LENGTHS = (7, 3, 12)
STATES = np.random.default_rng(0).uniform(-1, 1, (5, 1, 4)).repeat(2, 1).astype(np.float32)


@pytest.fixture
def camera_episodes():
    """Episodes of unequal lengths, one of them shorter than the horizon."""
    episodes = [
        {key: values[:length] for key, values in episode.items()}
        for episode, length in zip(generate_reach_episodes(3), EPISODE_LENGTHS, strict=True)
    ]
    return [
        episode | {"camera": np.stack([scenes.render_image(state[:2]) for state in episode["state"]])}
        for episode in episodes
    ]


def collect_windows(dataset, **loader_options):
    batches = list(DataLoader(dataset, batch_size=5, **loader_options))
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def sample_with_model(model, history, noise):
    observation = {name: torch.from_numpy(values) for name, values in history.items()}
    return model.sample_actions(observation, torch.from_numpy(noise)).detach().numpy()


def assert_same_actions(model, run, history, **load_options):
    noise = np.random.default_rng(1).standard_normal(model.spec.noise_shape(len(history["state"])), np.float32)
    expected = deftly.load(run, **load_options).predict_horizon(history, noise)
    np.testing.assert_allclose(sample_with_model(model, history, noise), expected, atol=1e-5)


def test_windows_and_padding_mask_match_their_definition(camera_episodes):
    dataset = deftly.WindowDataset(camera_episodes, obs=["state", "camera"], n_obs=2, horizon=5)
    windows = collect_windows(dataset)
    assert set(windows) == {"state", "camera", "action", "action_is_pad"}
    assert (windows["camera"].dtype, windows["action_is_pad"].dtype) == (torch.uint8, torch.bool)
    frames = [(episode, step) for episode in camera_episodes for step in range(len(episode["action"]))]
    assert len(dataset) == len(windows["action"]) == len(frames)
    for index, (episode, step) in enumerate(frames):
        last_step = len(episode["action"]) - 1
        action_steps = step + np.arange(5)
        np.testing.assert_array_equal(windows["state"][index], episode["state"][[max(step - 1, 0), step]])
        np.testing.assert_array_equal(windows["camera"][index, -1], episode["camera"][step])
        np.testing.assert_array_equal(windows["action"][index], episode["action"][action_steps.clip(max=last_step)])
        np.testing.assert_array_equal(windows["action_is_pad"][index], action_steps > last_step)
    torch.testing.assert_close(dataset[-1], {key: values[-1] for key, values in windows.items()})
    with pytest.raises(IndexError):
        dataset[len(dataset)]


def test_dataloader_workers_yield_the_same_windows_without_copying_the_frames(camera_episodes, tmp_path):
    deftly.convert(camera_episodes, tmp_path / "data", rate=10)
    dataset = deftly.WindowDataset(tmp_path / "data", obs=["state", "camera"], horizon=5)
    expected = collect_windows(dataset)
    torch.testing.assert_close(collect_windows(dataset, num_workers=1, multiprocessing_context="forkserver"), expected)
    assert len(pickle.dumps(dataset)) < expected["camera"][:, -1].numel() / 4


def test_in_memory_dataset_can_be_pickled_for_workers(camera_episodes):
    dataset = deftly.WindowDataset(camera_episodes, obs=["state", "camera"])
    torch.testing.assert_close(collect_windows(pickle.loads(pickle.dumps(dataset))), collect_windows(dataset))


def test_window_dataset_rejects_options_and_data_that_do_not_fit(reach_run):
    model = deftly.load_model(reach_run)
    with pytest.raises(deftly.InputError, match="'steps'"):
        deftly.WindowDataset(generate_reach_episodes(2), steps=10)
    with pytest.raises(deftly.InputError, match="'horizon'"):
        deftly.WindowDataset(generate_reach_episodes(2), model, horizon=4)
    with pytest.raises(deftly.InputError, match="state"):
        deftly.WindowDataset(
            [episode | {"state": episode["state"][:, :3]} for episode in generate_reach_episodes(2)], model
        )


@pytest.mark.parametrize("options", [{}, {"sampler": "ddpm", "sampling_steps": 3}])
def test_load_model_samples_the_same_actions_as_load(reach_run, options):
    model = deftly.load_model(reach_run, **options)
    assert isinstance(model, nn.Module)
    assert not model.training
    assert_same_actions(model, reach_run, {"state": STATES}, **options)
    assert model.sample_actions({"state": torch.from_numpy(STATES)}).shape == (5, 8, 2)


def test_compute_loss_is_seeded_and_reaches_every_parameter(reach_run):
    model = deftly.load_model(reach_run)
    batch = collect_windows(deftly.WindowDataset(generate_reach_episodes(10), model))
    loss, repeated_loss = (model.compute_loss(batch, torch.Generator().manual_seed(0)) for _ in range(2))
    assert loss.shape == ()
    assert loss == repeated_loss
    assert loss < deftly.build_model(generate_reach_episodes(10), **TINY_OPTIONS).compute_loss(batch) / 3
    loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_plain_optimizer_loop_trains_a_model_that_load_opens(tmp_path):
    episodes = generate_reach_episodes(30)
    model = deftly.build_model(episodes, **TINY_OPTIONS)
    torch.manual_seed(0)
    loader = DataLoader(deftly.WindowDataset(episodes, model), batch_size=64, shuffle=True)
    validation_batch = collect_windows(deftly.WindowDataset(generate_reach_episodes(5, seed=1), model))

    def compute_error():
        actions = model.sample_actions(validation_batch, torch.zeros(model.spec.noise_shape(5 * 24)))
        return (actions - validation_batch["action"]).abs().mean().item()

    initial_error = compute_error()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(15):
        for batch in loader:
            optimizer.zero_grad()
            model.compute_loss(batch).backward()
            optimizer.step()
    model.eval()
    assert compute_error() < initial_error / 3
    deftly.save_model(model, tmp_path)
    assert_same_actions(model, tmp_path, {"state": STATES})
    with pytest.raises(deftly.InputError, match="already holds a finished run"):
        deftly.save_model(model, tmp_path)


def test_save_model_stores_changed_weights_and_sampling_options(reach_run, tmp_path):
    model = deftly.load_model(reach_run, sampling_steps=3)
    with torch.no_grad():
        next(model.parameters()).mul_(0.5)
    deftly.save_model(model, tmp_path / "run")
    assert deftly.configure(tmp_path / "run")["sampling_steps"] == 3
    assert_same_actions(model, tmp_path / "run", {"state": STATES})
    with pytest.raises(deftly.InputError, match="load_model or build_model"):
        deftly.save_model(nn.Linear(1, 1), tmp_path / "other")


class RecordingCallback(deftly.Callback):
    def __init__(self):
        self.events = []
        self.losses = []
        self.logged_metrics = []

    def on_train_start(self, trainer):
        self.events.append(("train_start", trainer.step))

    def on_step_start(self, trainer):
        self.events.append(("step_start", trainer.step))

    def on_step_end(self, trainer, loss):
        self.events.append(("step_end", trainer.step))
        self.losses.append(loss)

    def on_log(self, trainer, metrics):
        self.logged_metrics.append(metrics)

    def on_train_end(self, trainer):
        self.events.append(("train_end", trainer.step))


def test_trainer_calls_callbacks_and_returns_a_model_that_load_opens(camera_episodes, tmp_path):
    model = deftly.build_model(camera_episodes, **scenes.TRAINING_OPTIONS, obs=["state", "camera"])
    initial_parameters = copy.deepcopy(list(model.parameters()))
    callback = RecordingCallback()
    dataset = deftly.WindowDataset(camera_episodes, model)
    config = deftly.TrainingConfig(steps=2, batch_size=4)
    ema_model = deftly.Trainer(model, dataset, tmp_path / "training", config, callbacks=[callback]).fit()
    step_events = [("step_start", 0), ("step_end", 1), ("step_start", 1), ("step_end", 2)]
    assert callback.events == [("train_start", 0), *step_events, ("train_end", 2)]
    assert [metrics["loss"] for metrics in callback.logged_metrics] == callback.losses
    assert not any(map(torch.equal, ema_model.parameters(), initial_parameters))

    deftly.save_model(ema_model, tmp_path / "run")
    history = {key: camera_episodes[0][key][None, :2] for key in ("state", "camera")}
    assert_same_actions(ema_model, tmp_path / "run", history)
    assert deftly.load(tmp_path / "run").act({key: values[0, 0] for key, values in history.items()}).shape == (2,)
    with pytest.raises(deftly.InputError, match="Choose another output directory"):
        deftly.Trainer(model, dataset, tmp_path / "training", config)


def test_build_model_and_trainer_reproduce_the_weights_of_train(tmp_path):
    episodes = generate_reach_episodes(6)
    options = TINY_OPTIONS | {"steps": 5, "holdout": 0}
    deftly.train(episodes, tmp_path / "run", **options)
    model = deftly.build_model(episodes, **options)
    config = deftly.TrainingConfig(steps=5, batch_size=options["batch_size"])
    ema_model = deftly.Trainer(model, deftly.WindowDataset(episodes, model), tmp_path / "training", config).fit()
    torch.testing.assert_close(ema_model.state_dict(), deftly.load_model(tmp_path / "run").state_dict(), rtol=0, atol=0)


class EarlyStopping(deftly.Callback):
    def on_step_start(self, trainer):
        trainer.should_stop = trainer.step == 3


def test_callback_of_train_stops_early_with_a_finished_run(tmp_path):
    callback = RecordingCallback()
    result = deftly.train(
        generate_reach_episodes(6), tmp_path, **TINY_OPTIONS | {"steps": 1000}, callbacks=[callback, EarlyStopping()]
    )
    assert callback.events[-1] == ("train_end", 3)
    assert (result.steps, result.loss) == (3, pytest.approx(np.mean(callback.losses)))
    assert np.isfinite(deftly.load(tmp_path).predict({"state": STATES})).all()


class RegularizedRegression(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.5), nn.Linear(64, 64), nn.Linear(64, 2))

    def compute_loss(self, batch, generator):
        error = self(batch["state"][:, -1]) - batch["action"][:, 0]
        return deftly.LossOutput(error.square().mean(), {"max_error": error.abs().max()})


class Interruption(deftly.Callback):
    def on_step_end(self, trainer, loss):
        if trainer.step == 10:
            raise KeyboardInterrupt


def test_resume_is_exact_with_batch_norm_and_dropout(tmp_path):
    dataset = deftly.WindowDataset(generate_reach_episodes(4))
    initial_model = RegularizedRegression()

    def fit_model(name, *callbacks):
        torch.seed()  # the state of the global generator must not matter
        config = deftly.TrainingConfig(steps=20, batch_size=16)
        model = copy.deepcopy(initial_model)
        return deftly.Trainer(model, dataset, tmp_path / name, config, callbacks=callbacks, checkpoint_seconds=0).fit()

    uninterrupted, interrupted, resumed = (RecordingCallback() for _ in range(3))
    expected = fit_model("uninterrupted", uninterrupted)
    with pytest.raises(KeyboardInterrupt):
        fit_model("resumed", interrupted, Interruption())
    assert interrupted.events[-1] == ("train_end", 10)
    actual = fit_model("resumed", resumed)
    assert resumed.events[0] == ("train_start", 9)  # a checkpoint precedes its step's update
    assert resumed.losses == uninterrupted.losses[9:]
    assert "max_error" in resumed.logged_metrics[-1]
    assert actual[1].num_batches_tracked == 20
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
