"""Declared geometry, inferred structure and normalization."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import deftly
from deftly.algorithms.training_plan import plan_training
from deftly.api import resolve_train_config
from deftly.errors import InputError
from deftly.features.windows import DemonstrationWindows
from deftly.inference.engine import PolicyEngine
from deftly.policies.diffusion import DiffusionPolicy
from deftly_runtime.graph import Graph
from toys import generate_reach_episodes


class FittedPolicy(NamedTuple):
    model: DiffusionPolicy
    states: torch.Tensor
    actions: torch.Tensor


def create_plan(episodes, recipe=None, **options):
    return plan_training(deftly.open_dataset(episodes), resolve_train_config(recipe, {"holdout": 0} | options))


def resolve_spec(episodes, **options):
    return create_plan(episodes, **options).policy.features


def fit_policy(episodes, **options):
    """Return an untrained policy with fitted normalization, and the states and actions of its training windows."""
    plan = create_plan(episodes, **options)
    model = plan.policy.build_module()
    windows = DemonstrationWindows(plan.demos, model.features, model.spec.n_obs, model.spec.horizon)
    model.fit_statistics(windows)
    batch = next(windows.iterate_batches())
    return FittedPolicy(model, model.get_states(batch), batch["action"])


def append_columns(episodes, key, create_columns):
    rng = np.random.default_rng(0)
    return [episode | {key: np.c_[episode[key], create_columns(rng)]} for episode in episodes]


def test_tracked_actions_are_relative_and_reported():
    episodes = append_columns(generate_reach_episodes(), "action", lambda rng: rng.normal(size=24))
    plan = create_plan(episodes)
    assert plan.policy.features.relative_state_indices == (0, 1, None)
    assert [dim.kind for dim in plan.policy.features.actions] == ["unknown"] * 3
    assert any("action[0] to state[0], action[1] to state[1]" in note for note in plan.notes)
    assert resolve_spec(episodes, relative="none").relative_state_indices == (None, None, None)
    assert resolve_spec(episodes, relative="action[0:2]=state[2:4]").relative_state_indices == (2, 3, None)


def test_deltas_and_discrete_actions_are_not_relative():
    episodes = [
        episode | {"action": episode["action"] - episode["state"][:, :2]} for episode in generate_reach_episodes()
    ]
    for key in ("state", "action"):
        episodes = append_columns(episodes, key, lambda _: np.arange(24) > 12)
    assert resolve_spec(episodes).relative_state_indices == (None, None, None)


def test_velocity_command_is_not_inferred_to_be_a_position():
    velocity = np.sin(np.arange(500) / 9)
    episode = {"state": np.c_[velocity.cumsum(), velocity], "action": np.roll(velocity, -1)}
    assert resolve_spec([episode]).actions[0].kind == "unknown"


def test_state_is_standardized_without_amplifying_drift_of_constants():
    episodes = append_columns(
        generate_reach_episodes(), "state", lambda rng: np.c_[np.full(24, 3.0), rng.normal(0, 1e-7, 24)]
    )
    model, states, _ = fit_policy(episodes)
    features = model.state_transform(states)
    assert features[:, -1, :4].mean(0).abs().max() < 1e-4
    assert features[:, -1, :4].std(0).numpy() == pytest.approx(1, abs=0.01)
    drifted = model.state_transform(states + torch.tensor([0, 0, 0, 0, 0.001, 0.001]))
    assert (drifted - features).abs().max() < 0.11
    assert model.state_transform(states * 1e30).abs().max() <= 10


def test_constant_action_decodes_exactly_and_others_are_clipped():
    model, states, actions = fit_policy(append_columns(generate_reach_episodes(), "action", lambda _: np.full(24, 0.7)))
    decoded = model.decode_actions(100 * torch.randn_like(actions), states[:, -1:])
    assert (decoded[..., 2] == np.float32(0.7)).all()
    assert decoded.abs().max() <= 1


def test_clipping_range_extends_to_a_joint_outside_it():
    model, _, actions = fit_policy(generate_reach_episodes())
    chunks = 100 * torch.randn_like(actions)
    assert model.decode_actions(chunks, torch.tensor([[[1.5, 0, 0, 0]]]))[..., 0].max() == 1.5
    assert model.decode_actions(chunks, torch.tensor([[[1e9, 0, 0, 0]]]))[..., 0].max() <= 3


def create_slow_episodes(joint_count):
    rng = np.random.default_rng(0)
    steps = np.arange(201)[:, None]
    paths = [np.sin(steps / rng.uniform(30, 60, joint_count) + rng.uniform(0, 6, joint_count)) for _ in range(8)]
    return [{"state": path[:-1], "action": path[1:]} for path in paths]


def test_slow_joints_get_noise_free_velocities_and_only_a_whole_arm_gets_state_noise():
    model, states, _ = fit_policy(create_slow_episodes(7), history_dropout=0)
    features = model.state_transform(states)
    augmented = model.state_transform.augment_features(features, torch.Generator().manual_seed(0))
    assert features[:, 0, 7:].square().mean(0).numpy() == pytest.approx(1, abs=0.05)
    assert torch.equal(augmented[..., 7:], features[..., 7:])
    assert (augmented - features)[..., :7].std() > model.features.state_noise == 1
    assert resolve_spec(create_slow_episodes(2)).state_noise == 0
    with_object = append_columns(create_slow_episodes(7), "state", lambda rng: rng.normal(size=(200, 3)))
    assert resolve_spec(with_object).state_noise == 0


@pytest.mark.slow
def test_chunk_wider_than_the_network_is_smooth(tmp_path, quickly):
    episodes = create_slow_episodes(12)
    history = {"state": episodes[0]["state"][10:110].reshape(50, 2, 12)}

    def measure_roughness(name, **options):
        run = tmp_path / name
        deftly.train(episodes, run, width=64, depth=2, steps=600, batch_size=128, sampling_steps=2, **options)
        return float(np.abs(np.diff(deftly.load(run, seed=0).predict_horizon(history), 2, axis=1)).mean())

    assert measure_roughness("default") < measure_roughness("velocity", prediction="velocity") / 5


def create_rotating_episodes():
    angles = np.random.default_rng(0).uniform(0, 7, (20, 1)) + 0.2 * np.arange(31)
    return [{"state": path[:-1], "action": path[1:]} for path in angles % (2 * np.pi)]


def test_state_and_action_angles_are_continuous_across_the_wrap():
    model, states, actions = fit_policy(create_rotating_episodes(), angles="action", horizon=4)
    assert model.features.state_geometry.angles == (0,)
    assert model.features.relative_state_indices == (0,)
    below, above = model.state_transform(torch.tensor([[[2 * np.pi - 1e-4]], [[1e-4]]]))
    assert torch.allclose(below, above, atol=1e-3)
    assert model.action_transform.normalizer.mean[0, 0] == pytest.approx(0.2, abs=1e-4)
    state = states[:, -1:]
    assert torch.allclose(model.decode_actions(model.encode_actions(actions, state), state), actions, atol=1e-4)


def create_object_episodes(is_planar, order="xyzw"):
    """Return episodes with a random object pose. In the object's frame, the tip and the action are constant."""
    rng = np.random.default_rng(0)
    size = 2 if is_planar else 3
    episodes = []
    for _ in range(40):
        origin = rng.normal(size=size)
        angle = rng.uniform(-3, 3)
        rotation = Rotation.from_euler("z", angle) if is_planar else Rotation.random(rng=rng)
        pose = np.r_[origin, angle if is_planar else rotation.as_quat(scalar_first=order == "wxyz")]
        axes = rotation.as_matrix()[:size, :size]
        tip = origin + axes @ np.arange(1, size + 1)
        episodes.append({"tip": [tip], "object": [pose], "action": [tip + 0.1 * axes[:, 0]]})
    return episodes


@pytest.mark.parametrize("frame", ["object", "object:xyzw", "object:wxyz"])
@pytest.mark.slow
def test_features_in_a_reference_frame_are_invariant_to_its_pose(frame):
    episodes = create_object_episodes(is_planar=frame == "object", order=frame[-4:])
    model, states, actions = fit_policy(
        episodes, obs=["tip", "object"], points=["tip", "action"], frame=frame, horizon=4, sampling_steps=1, depth=1
    )
    size = actions.shape[-1]
    assert model.state_transform.normalizer.mean[-size:].numpy() == pytest.approx(np.arange(1, size + 1), abs=1e-4)
    assert model.action_transform.normalizer.mean[0].numpy() == pytest.approx(0.1 * np.eye(size)[0], abs=1e-4)
    assert torch.allclose(model.decode_actions(torch.zeros_like(actions), states[:, -1:]), actions, atol=1e-4)
    engine = PolicyEngine(model.eval().requires_grad_(False), has_prefix=False)
    inputs = {"tip": states[..., :size].numpy(), "object": states[..., size:].numpy()}
    inputs["noise"] = np.ones((40, 4, size), np.float32)
    graph = Graph(engine.trace_graph("float32").SerializeToString())
    assert graph(inputs) == pytest.approx(engine.predict_chunk(inputs), abs=1e-4)


def test_state_features_are_invariant_to_quaternion_sign():
    model, states, _ = fit_policy(create_object_episodes(is_planar=False), obs="object", poses="object:xyzw")
    flipped = states * torch.tensor([1, 1, 1, -1, -1, -1, -1])
    assert torch.allclose(model.state_transform(flipped), model.state_transform(states), atol=1e-5)


def test_only_converging_columns_get_terminal_state_features():
    rng = np.random.default_rng(0)
    ramp = np.linspace(1, 0, 20)[:, None]
    paths = [ramp * rng.normal(0, 50, 2) + rng.normal([7, 0], [1, 50]) for _ in range(100)]
    episodes = [{"state": path, "action": path} for path in paths]
    (feature,) = resolve_spec(episodes).terminal_state_features
    assert (feature.column, feature.center) == (0, pytest.approx(7, abs=0.4))
    assert resolve_spec(episodes, terminal_state_features=False).terminal_state_features == ()


def test_symmetry_doubles_the_episodes():
    actions = fit_policy(
        generate_reach_episodes(2), symmetries="state[0,2] = -state[0,2]; action[0] = -action[0]"
    ).actions
    original, mirrored = actions.chunk(2)
    assert torch.equal(mirrored, original * torch.tensor([-1, 1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": "joints"}, r"no feature 'joints'. There are: action \(2,\), state \(4,\)"),
        ({"obs": ["state[0]", "state[1]"]}, "Rename one"),
        ({"poses": "state"}, "has 4 dimensions"),
        ({"points": "state"}, "2 or 3 dimensions"),
        ({"points": "state[0:3]", "frame": "state[0:3]"}, "2-dimensional"),
        ({"relative": "action=state"}, "same size"),
        ({"action_units": ["m", "m", "m"]}, "3 entries for 2"),
        ({"action_kinds": "torque"}, "torque"),
        ({"n_executed": 99}, "horizon"),
        ({"steps": "many"}, "steps"),
        ({"stepz": 1}, "Choose from.*steps"),
    ],
)
def test_invalid_options_are_rejected_with_the_cause(options, message):
    with pytest.raises(InputError, match=message):
        resolve_spec(generate_reach_episodes(2), **options)


def test_degrees_are_rejected_as_radians():
    episodes = [episode | {"state": np.degrees(episode["state"])} for episode in create_rotating_episodes()]
    with pytest.raises(InputError, match="radians"):
        resolve_spec(episodes, angles="state")


@pytest.mark.realdata
def test_pusht_relative_actions_and_angle_are_inferred_without_a_recipe(demos_directory):
    spec = resolve_spec(demos_directory / "pusht.zarr")
    assert (spec.relative_state_indices, spec.state_geometry.angles) == ((0, 1), (4,))
    assert [dim.kind for dim in spec.actions] == ["unknown", "unknown"]  # the zarr declares none
    assert resolve_spec(demos_directory / "pusht.zarr", recipe="pusht-state").frame == (2, 3, 4)
