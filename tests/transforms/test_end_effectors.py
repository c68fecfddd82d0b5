"""Actions with rotations, and corrections to another model's actions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import deftly
from deftly.errors import InputError
from deftly.geometry.rotations import decode_rotation_6d, encode_rotation_6d, from_quaternion, to_quaternion
from deftly.inference.engine import PolicyEngine
from deftly_runtime.graph import Graph
from toys import TINY_OPTIONS, generate_reach_episodes

FORMS = {
    "xyzw": Rotation.as_quat,
    "wxyz": lambda rotation: rotation.as_quat(scalar_first=True),
    "rotvec": Rotation.as_rotvec,
    "xyz": lambda rotation: rotation.as_euler("xyz"),
    "ZYX": lambda rotation: rotation.as_euler("ZYX"),
    "xyz-degrees": lambda rotation: rotation.as_euler("xyz", degrees=True),
}
TWIST = Rotation.from_rotvec([0, 0, 0.3])


@given(st.sampled_from(list(FORMS)), st.integers(0, 1000))
def test_rotation_representations_match_scipy(form, seed):
    rotations = Rotation.random(8, rng=seed)
    quaternions = to_quaternion(torch.tensor(FORMS[form](rotations)), form)
    round_trip = to_quaternion(from_quaternion(decode_rotation_6d(encode_rotation_6d(quaternions)), form), form)
    for result in (quaternions, round_trip):
        assert (Rotation.from_quat(result.numpy()).inv() * rotations).magnitude().max() < 1e-5


def create_twists(form, count, seed):
    """Return random poses, actions that rotate each about its own z axis and raise it, and the actions' rotations."""
    positions = np.random.default_rng(seed).normal(size=(count, 3))
    rotations = Rotation.random(count, rng=seed)
    states = np.c_[positions, FORMS[form](rotations)]
    actions = np.c_[positions + np.array([0, 0, 0.1]), FORMS[form](rotations * TWIST)]
    return np.float32(states), np.float32(actions), rotations * TWIST


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("wxyz", {"relative": "action=state"}),
        ("xyz", {"relative": "none", "steps": 800}),
        ("xyzw", {"relative": "action=state", "rotations": "so3"}),
    ],
)
@pytest.mark.slow
def test_policy_learns_rotations_over_all_of_so3(tmp_path, quickly, form, options):
    states, actions, _ = create_twists(form, 1500, 0)
    data = [{"state": states[[row, row]], "action": actions[[row, row]]} for row in range(len(states))]
    options = TINY_OPTIONS | {"steps": 400, "horizon": 2, "n_executed": 1, "sampling_steps": 3} | options
    deftly.train(data, tmp_path, **options, poses=[f"state:{form}", f"action:{form}"])
    states, _, expected = create_twists(form, 100, 1)
    predicted = deftly.load(tmp_path, seed=0).predict({"state": np.stack([states] * 2, 1)})[:, 0]
    quaternions = to_quaternion(torch.tensor(predicted[:, 3:]), form).numpy()
    assert np.median((Rotation.from_quat(quaternions).inv() * expected).magnitude()) < 0.15
    if predicted.shape[1] == 7:
        np.testing.assert_allclose(np.linalg.norm(predicted[:, 3:], axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("rotations", ["6d", "so3"])
def test_graph_matches_eager_for_a_relative_quaternion_and_absolute_euler_angles(rotations):
    states, quaternion_poses, _ = create_twists("wxyz", 40, 0)
    actions = np.c_[quaternion_poses, create_twists("xyz", 40, 1)[1]]
    model = deftly.build_model(
        [{"state": states, "action": actions}],
        **TINY_OPTIONS | {"depth": 1, "sampling_steps": 1},
        poses=["state:wxyz", "action[0:7]:wxyz", "action[7:13]:xyz"],
        relative="action[0:7]=state",
        rotations=rotations,
    )
    noise = np.random.default_rng(0).standard_normal(model.spec.noise_shape(20), np.float32)
    inputs = {"state": states.reshape(20, 2, 7), "noise": noise}
    engine = PolicyEngine(model.eval().requires_grad_(False), has_prefix=False)
    graph = Graph(engine.trace_graph("float32").SerializeToString())
    np.testing.assert_allclose(graph(inputs), engine.predict_chunk(inputs), atol=1e-3)


def test_action_quaternion_requires_an_explicit_order(tmp_path):
    states, actions, _ = create_twists("xyzw", 20, 0)
    with pytest.raises(InputError, match="xyzw"):
        deftly.train([{"state": states, "action": actions}], tmp_path, **TINY_OPTIONS, poses="action")


def test_policy_corrects_a_base_action(tmp_path, quickly):
    def add_base_action(episode):
        return {"state": episode["state"][:, :2], "base": episode["action"] + 0.2, "action": episode["action"]}

    data = list(map(add_base_action, generate_reach_episodes()))
    deftly.train(data, tmp_path, **TINY_OPTIONS | {"steps": 200}, obs="state", base_action="base")
    episode = add_base_action(generate_reach_episodes(1, seed=5)[0])
    history = {key: np.stack([episode[key][:-1], episode[key][1:]], 1) for key in ("state", "base")}
    assert np.abs(deftly.load(tmp_path, seed=0).predict(history)[:, 0] - episode["action"][1:]).mean() < 0.01
