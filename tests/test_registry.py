"""The registry's errors, and third-party samplers, transforms and algorithms in `train` and `load`."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import deftly
from deftly import InputError, register_component, registry
from deftly.diffusion import Step
from deftly.files import read_json
from deftly.registry import create_component, format_component, list_components
from toys import TINY_OPTIONS, generate_reach_episodes

HISTORY = {"state": np.random.default_rng(0).uniform(-1, 1, (5, 1, 4)).repeat(2, 1).astype(np.float32)}
NOISE = np.random.default_rng(1).standard_normal((5, 8, 2), np.float32)


@dataclass(frozen=True)
class ExtrapolatedEuler:
    """Euler's method, with each displacement multiplied by `gain`."""

    gain: float = 1.0

    def build_sampler(self):
        return self

    def step(self, denoiser, space, x, current_level, next_level, state=None):
        displacement = denoiser(x, current_level, next_level).compute_displacement(current_level, next_level)
        return Step(space.apply_tangent(x, self.gain * displacement))


class GoalRelativeTransform(deftly.Transform):
    """Subtracts the goal from the actions, and divides them by a fitted scale."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def fit_statistics(self, dataset):
        self.scale.fill_(100 * max(batch["action"].abs().max() for batch in dataset.iterate_batches()))

    def transform_batch(self, batch):
        if "action" not in batch:
            return batch
        return batch | {"action": (batch["action"] - batch["state"][:, -1:, 2:]) / self.scale}

    def invert_actions(self, actions, observation):
        return actions * self.scale + observation["state"][..., 2:]


@dataclass(frozen=True)
class GoalRelativeConfig:
    def build_module(self, shape):
        return GoalRelativeTransform()


class ShiftedCloning(deftly.Algorithm):
    """Imitates the actions plus `shift`, and fits a parameter of its own to `shift`."""

    def __init__(self, policy, shift):
        super().__init__(policy)
        self.shift = shift
        self.shift_estimate = torch.nn.Parameter(torch.zeros(()))

    def compute_loss(self, batch, generator):
        imitation_loss = self.policy.compute_loss(batch | {"action": batch["action"] + self.shift}, generator)
        shift_error = (self.shift_estimate - self.shift).abs()
        return deftly.LossOutput(imitation_loss + shift_error, {"shift_error": shift_error})


@dataclass(frozen=True)
class ShiftedCloningConfig(deftly.AlgorithmConfig):
    shift: float = 0.0

    def build_algorithm(self, policy):
        return ShiftedCloning(policy, self.shift)


@pytest.fixture(autouse=True)
def registered_components(monkeypatch):
    """Register this module's components for one test."""
    for kind, name, component_class in (
        ("sampler", "extrapolated", ExtrapolatedEuler),
        ("transform", "goal-relative", GoalRelativeConfig),
        ("algorithm", "shifted", ShiftedCloningConfig),
    ):
        monkeypatch.setitem(registry._components[kind], name, component_class)  # so that teardown removes the name
        register_component(kind, name)(component_class)


def compute_validation_residuals(policy):
    """Return the predicted minus the demonstrated actions, at the start of unseen episodes."""
    episodes = generate_reach_episodes(20, seed=1)
    states = np.stack([episode["state"][[0, 0]] for episode in episodes])
    actions = policy.predict_horizon({"state": states}, np.zeros(policy.spec.noise_shape(20)))
    return actions - np.stack([episode["action"][:8] for episode in episodes])


def test_duplicate_name_raises_with_both_classes():
    with pytest.raises(InputError, match=r"ExtrapolatedEuler and .*EulerConfig both register the sampler 'euler'"):
        register_component("sampler", "euler")(ExtrapolatedEuler)
    assert list_components("sampler")["euler"] is not ExtrapolatedEuler


def test_redefined_class_replaces_its_registration():
    """As when a notebook cell is executed twice."""
    redefined_class = type("ExtrapolatedEuler", (ExtrapolatedEuler,), {"__module__": __name__})
    register_component("sampler", "extrapolated")(redefined_class)
    assert type(create_component("sampler", "extrapolated")) is redefined_class


@pytest.mark.parametrize(
    ("kind", "name", "component_class", "message"),
    [
        ("optimizer", "lion", ExtrapolatedEuler, "component kind 'optimizer'.*encoder, backbone"),
        ("sampler", "my sampler", ExtrapolatedEuler, "'my sampler' may contain only"),
        ("transform", "module", GoalRelativeTransform, "GoalRelativeTransform must be a dataclass"),
    ],
)
def test_invalid_registration_raises(kind, name, component_class, message):
    with pytest.raises(InputError, match=message):
        register_component(kind, name)(component_class)


@pytest.mark.parametrize(
    ("specifier", "message"),
    [
        ("missing", "sampler 'missing'.*extrapolated.*If a plugin provides the sampler"),
        ("extrapolated(gian=2)", "sampler 'extrapolated': unknown key.*gian"),
        ("extrapolated(gain='high')", "sampler 'extrapolated'.*float.*gain"),
        ("extrapolated(2)", r"Cannot parse.*NAME\(OPTION=VALUE"),
        ("extrapolated(gain=2", "Cannot parse"),
        ("extrapolated(gain=high)", "Cannot parse"),
        ("extrapolated(gain=abs(2))", "Cannot parse"),
        ("extrapolated(gain=2).gain", "Cannot parse"),
    ],
)
def test_invalid_specifier_raises_before_train_writes(tmp_path, specifier, message):
    with pytest.raises(InputError, match=message):
        deftly.train(generate_reach_episodes(2), tmp_path / "run", sampler=specifier)
    assert not (tmp_path / "run").exists()


def test_format_component_inverts_create_component_and_includes_defaults():
    assert format_component(create_component("sampler", "extrapolated")) == "extrapolated(gain=1.0)"
    assert format_component(create_component("sampler", " extrapolated( gain = 2 ) ")) == "extrapolated(gain=2.0)"
    assert create_component("sampler", "extrapolated(gain=2)", gain=3) == ExtrapolatedEuler(2)


@pytest.mark.usefixtures("quickly")
def test_registered_sampler_is_stored_by_train_and_selected_by_load(tmp_path):
    deftly.train(generate_reach_episodes(6), tmp_path, **TINY_OPTIONS | {"steps": 2}, sampler="extrapolated(gain=0.5)")

    def predict_actions(**options):
        return deftly.load(tmp_path, **options).predict(HISTORY, NOISE)

    np.testing.assert_array_equal(predict_actions(), predict_actions(sampler="extrapolated(gain=0.5)"))
    np.testing.assert_allclose(predict_actions(sampler="extrapolated"), predict_actions(sampler="euler"), atol=1e-6)
    assert np.abs(predict_actions() - predict_actions(sampler="euler")).max() > 0.01


@pytest.mark.usefixtures("quickly")
def test_registered_transform_is_inverted_in_eager_torch_and_in_the_exported_graph(tmp_path, monkeypatch):
    run = tmp_path / "run"
    options = TINY_OPTIONS | {"steps": 200, "relative": "none", "action_kinds": "position", "sampler": "extrapolated"}
    deftly.train(generate_reach_episodes(), run, **options, rate=20, transforms=["goal-relative"])
    model = deftly.load_model(run)
    assert model.transforms[0].scale > 50
    assert model.action_transform.high.max() < 0.03  # the normalizer was fitted to the transformed actions
    eager_policy = deftly.load(run, compiled=False)
    assert np.abs(compute_validation_residuals(eager_policy)).mean() < 0.15  # without the inverse, it exceeds 0.4
    exported_path = deftly.export(run, tmp_path / "policy.onnx").path

    monkeypatch.delitem(registry._components["transform"], "goal-relative")
    actual = deftly.load(exported_path).predict(HISTORY, NOISE)  # which needs no registered component
    np.testing.assert_allclose(actual, eager_policy.predict(HISTORY, NOISE), atol=1e-4)
    with pytest.raises(InputError, match=r"transform 'goal-relative'.*install or import"):
        deftly.load(run, compiled=False)


@pytest.mark.usefixtures("quickly")
def test_registered_algorithm_trains_the_policy_and_its_own_parameters(tmp_path, monkeypatch):
    deftly.train(generate_reach_episodes(), tmp_path, **TINY_OPTIONS | {"steps": 200}, algorithm="shifted(shift=0.1)")
    history = read_json(tmp_path / "metrics.json")["history"]
    assert history[0]["shift_error"] == pytest.approx(0.1)
    assert history[-1]["shift_error"] < 0.01
    monkeypatch.delitem(registry._components["algorithm"], "shifted")  # only training needs it
    assert compute_validation_residuals(deftly.load(tmp_path)).mean() == pytest.approx(0.1, abs=0.03)
