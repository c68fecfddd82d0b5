"""Wrapping angles and flipping rotations are detected, learned along the shortest arc, and returned as in the data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import deftly
from deftly.data.wraparound import find_arc, find_wraparounds
from deftly.errors import InputError
from toys import TINY_OPTIONS

OPTIONS = TINY_OPTIONS | {"steps": 250, "rate": 30, "action_kinds": "position", "holdout": 0, "sampler": "euler"}
CONVENTIONS = [("degrees", 360, 0), ("degrees", 360, -180), ("radians", 2 * np.pi, 0), ("radians", 2 * np.pi, -np.pi)]


def create_oscillations(seed, count=20):
    """Return ``(count, 61)``, in turns: a joint oscillates about zero, by at most 0.3 degrees per step."""
    return 0.015 * np.sin(np.arange(61) / 20 + np.random.default_rng(seed).uniform(0, 2 * np.pi, (count, 1)))


def create_downward_rotations(turns):
    """Return rotations that oscillate about half a turn around a horizontal axis, as a downward gripper's do."""
    return Rotation.from_rotvec((np.pi + 2 * np.pi * turns.reshape(-1, 1)) * [0.8, 0.6, 0])


def build_episodes(values):
    return [{"state": np.float32(rows[:-1]), "action": np.float32(rows[1:])} for rows in values]


def predict_next(policy, values):
    """Return the first action for pairs of states in `values` ``(episodes, T, D)``, and the recorded one."""
    history = np.concatenate([values[:, start : start + 2] for start in range(0, 56, 4)])
    noise = np.random.default_rng(0).standard_normal(policy.spec.noise_shape(len(history)))
    return policy.predict({"state": history}, noise)[:, 0], np.concatenate(values[:, 2:58:4].transpose(1, 0, 2))


@given(st.integers(0, 1000), st.sampled_from(CONVENTIONS), st.integers(0, 3))
def test_a_wrapping_column_is_found_among_others(seed, convention, column):
    form, period, lower_bound = convention
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 0.05, (20 * 61, 4)).cumsum(0)
    values[:, column] = (create_oscillations(seed).ravel() * period) % period + lower_bound
    assert find_wraparounds(values, 61 * np.arange(1, 21)) == [(form, (column,))]


@pytest.mark.parametrize(
    "values",
    [
        179 * np.sin(np.arange(600) / 50),  # between two hard stops
        6.0 * (np.arange(600) // 40 % 2),  # a binary command
        330 * (np.arange(600) // 40 % 2) + np.random.default_rng(0).normal(0, 0.5, 600),
        np.random.default_rng(0).uniform(-np.pi, np.pi, 600),
        np.r_[np.full(300, 1.0), np.full(300, 359.0)],  # on both sides, but in different episodes
    ],
)
def test_other_large_steps_are_not_wraps(values):
    assert find_wraparounds(values[:, None], np.array([300, 600])) == []


def test_rotation_vectors_quaternions_and_euler_angles_are_distinguished():
    turns = create_oscillations(0)
    ends = 61 * np.arange(1, 21)
    rotations = create_downward_rotations(turns)
    position = 0.3 + turns.reshape(-1, 1) * [1, 2, 3]
    for components, expected in [
        (rotations.as_rotvec(), [("rotvec", (3, 4, 5))]),
        (rotations.as_quat(canonical=True), [("quaternion", (3, 4, 5, 6))]),
        (rotations.as_euler("xyz"), [("radians", (3,))]),
        (rotations.as_euler("xyz", degrees=True), [("degrees", (3,))]),
    ]:
        assert find_wraparounds(np.c_[position, components, position[:, 0]], ends) == expected


def test_a_binary_command_beside_small_deltas_is_not_a_quaternion():
    values = np.c_[np.random.default_rng(0).normal(0, 0.02, (600, 3)), 1 - 2 * (np.arange(600) // 40 % 2)]
    assert find_wraparounds(values, np.array([600])) == []


def test_an_arc_is_the_shortest_one():
    assert find_arc(np.array([350.0, 359, 1, 20]), 360) == (-10, 20)


@pytest.mark.parametrize(("convention", "relative"), [(CONVENTIONS[0], "auto"), (CONVENTIONS[3], "none")])
def test_a_wrapping_joint_is_learned_exported_and_limited_along_the_shortest_arc(
    tmp_path, quickly, convention, relative
):
    form, period, lower_bound = convention
    training_angles, test_angles = (
        (create_oscillations(seed)[..., None] * period) % period + lower_bound for seed in (0, 1)
    )
    notes = deftly.train(build_episodes(training_angles), tmp_path / "run", **OPTIONS, relative=relative).notes
    assert sum(f"angle in {form}" in note for note in notes) == 2
    policy = deftly.load(deftly.export(tmp_path / "run", tmp_path / "a.onnx", prefix=True).path)
    actions, expected = predict_next(policy, test_angles)
    assert (lower_bound <= actions).all() and (actions <= lower_bound + period).all()
    assert np.abs((actions - expected + period / 2) % period - period / 2).max() < period * 3 / 360

    guard = deftly.Guard(policy)
    (limits,) = guard.list_limits()
    assert limits.max_step == pytest.approx(0.015 / 20 * period, rel=0.02)
    assert limits.high - limits.low == pytest.approx(0.03 * period, rel=0.02)
    before = np.array([lower_bound + limits.max_step / 2])
    after = guard.limit(np.array([lower_bound + 0.99 * period]), before)
    assert after == pytest.approx(lower_bound + period - limits.max_step / 2, abs=1e-6 * period)
    assert deftly.evaluate_on_data(tmp_path / "run", build_episodes(test_angles), report=False).error < period * 2 / 360


@pytest.mark.parametrize("form", ["rotvec", "quaternion"])
def test_a_flipping_rotation_is_learned_and_returned_in_its_convention(tmp_path, quickly, capsys, form):
    def create_components(seed):
        rotations = create_downward_rotations(create_oscillations(seed))
        return (rotations.as_rotvec() if form == "rotvec" else rotations.as_quat(canonical=True)).reshape(20, 61, -1)

    deftly.train(build_episodes(create_components(0)), tmp_path, **OPTIONS)
    policy = deftly.load(tmp_path, compiled=False)
    to_rotation = Rotation.from_rotvec if form == "rotvec" else Rotation.from_quat
    actions, expected = predict_next(policy, create_components(1))
    assert "jump" not in capsys.readouterr().err
    assert np.degrees((to_rotation(actions.astype(float)).inv() * to_rotation(expected)).magnitude()).max() < 1
    assert (np.linalg.norm(actions, axis=1) <= np.pi + 1e-5).all() if form == "rotvec" else (actions[:, 3] >= 0).all()
    assert max(limits.max_step for limits in deftly.Guard(policy).list_limits()) < 0.07
    first = policy.act({"state": create_components(1)[0, 0]})
    assert (
        np.degrees((to_rotation(first.astype(float)).inv() * to_rotation(create_components(1)[0, 0])).magnitude()) < 1
    )


def test_an_action_is_an_angle_if_only_its_measurement_wraps(tmp_path, quickly):
    """The joint has hard stops near ±175 degrees, and its encoder reads 0 to 360."""
    commands = 175 * np.sin(np.arange(301) / 40 + np.arange(6)[:, None])[..., None]
    episodes = [{"state": rows[:-1] % 360, "action": rows[1:]} for rows in commands]
    deftly.train(episodes, tmp_path, **OPTIONS | {"steps": 2})
    policy = deftly.load(tmp_path, compiled=False)
    assert policy.act({"state": [350.0]}) == pytest.approx(-10, abs=1.2)
    path = deftly.Guard(policy).clip_sequence(np.full((90, 1), -170.0), np.array([170.0]))
    assert path[-1] == pytest.approx(-170) and (np.diff(path, axis=0) <= 0).all()


def test_degrees_can_be_declared_where_the_data_never_crosses(tmp_path, quickly):
    episodes = build_episodes(350 + 360 * create_oscillations(0)[..., None])
    options = OPTIONS | {"steps": 2}
    with pytest.raises(InputError, match=":degrees"):
        deftly.train(episodes, tmp_path / "radians", **options, angles=["state", "action"])
    deftly.train(episodes, tmp_path / "run", **options, angles=["state:degrees", "action:degrees"])
    guard = deftly.Guard(deftly.load(tmp_path / "run", compiled=False), max_step=2)
    assert guard.clip_sequence(np.full((2, 1), 350.0), np.array([1.0])).ravel() == pytest.approx([359, 357])


def test_finetune_rejects_a_wrap_that_the_run_has_not_learned(tmp_path, quickly):
    angles = 360 * create_oscillations(0)[..., None]
    deftly.train(build_episodes(angles + 20), tmp_path / "run", **OPTIONS | {"steps": 2})
    with pytest.raises(InputError, match="wraps around"):
        deftly.finetune(tmp_path / "run", data=build_episodes(angles % 360), out=tmp_path / "finetuned")
