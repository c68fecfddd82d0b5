"""The guard's limits, and the dataset statistics that they come from."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import deftly
import deftly_runtime
from deftly_runtime import Controller, Guard, InputError, NonFiniteError
from deftly_runtime.dataset_statistics import DatasetStatistics
from deftly_runtime.guarded_policy import GuardedPolicy
from deftly_runtime.specs import ActionDim
from scripted_policy import DIMS, INITIAL_OBSERVATION, SPEC, STATISTICS, build_policy
from toys import TINY_OPTIONS, generate_reach_episodes


@given(st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 3), min_size=1, max_size=30))
def test_clip_sequence_enforces_range_and_max_step(chunk):
    initial_action = np.array([-0.5, 0, 1])
    actions = Guard(build_policy()).clip_sequence(np.float32(chunk), initial_action, tick=0)
    assert (actions >= [-1, 0, 0]).all()
    assert (actions <= 1).all()
    assert (np.abs(np.diff([initial_action, *actions], axis=0)) <= np.add(STATISTICS.max_step, 1e-6)).all()


def test_first_actions_ramp_from_measured_pose_outside_range():
    policy = build_policy()
    for step in (GuardedPolicy(policy, Guard(policy)).act, Controller(policy, blend=False).step):
        elbow = [step({"state": [-1.5, 1]})[0] for _ in range(6)]
        np.testing.assert_allclose(np.diff([-1.5, *elbow]), [0.025, 0.05, 0.075, 0.1, 0.1, 0.1], atol=1e-6)


def test_unmeasured_position_requires_pose():
    controller = Controller(build_policy(statistics=replace(STATISTICS, measured_by=[None] * 3)), blend=False)
    with pytest.raises(InputError, match="No observation measures elbow, so"):
        controller.step(INITIAL_OBSERVATION)
    controller.reset(pose=[0.3, 0, 1])
    assert controller.step(INITIAL_OBSERVATION)[0] == pytest.approx(0.325)


def test_unknown_action_kind_must_be_declared():
    policy = build_policy(spec=replace(SPEC, actions=(*DIMS[:2], ActionDim("grip"))))
    for constructor in (Guard, Controller, deftly.Server):
        with pytest.raises(InputError, match="Is grip a position, a delta or a velocity"):
            constructor(policy)
    assert Guard(policy, kinds=["delta"] * 3).hold(np.ones(3)).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([-28.6, 1], r"state\[0\] \(elbow\) is -28.6"),
        ([-28.6, 57], "degrees, not radians"),
        ([-0.009, 0.017], "radians, not degrees"),
    ],
)
def test_observation_in_wrong_unit_is_rejected(state, message):
    with pytest.raises(InputError, match=message):
        Controller(build_policy(), blend=False).step({"state": state})


@pytest.mark.parametrize(
    "limits", [{"max_step": np.nan}, {"low": 2}, {"high": [1, 2]}, {"low": 0.1}, {"kinds": "torque"}]
)
def test_invalid_limits_are_rejected(limits):
    with pytest.raises(InputError):
        Guard(build_policy(), **limits)


def test_speed_scale_and_rate_only_tighten_limits():
    guard = Guard(build_policy(), speed_scale=0.5)
    assert guard.step.tolist() == [0.05, 0.5, 0.5]
    assert guard.high.tolist() == [1, 0.5, 1]
    assert Guard(build_policy(), rate=100).step.tolist() == [0.05, 0.5, 0.5]
    assert Guard(build_policy(), rate=25).step.tolist() == STATISTICS.max_step
    for scale in (0, -1, 1.01, np.nan):
        with pytest.raises(InputError, match="only slows down"):
            Guard(build_policy(), speed_scale=scale)
    assert "elbow   position  -1 to 1   0.05      2.5         state[0]" in str(guard)


def test_second_guard_inherits_limits(reach_file):
    policy = deftly_runtime.load(reach_file, max_step=0.02, speed_scale=0.5)
    with deftly.Server(policy, port=0, high=0.5) as server:
        guards = (Controller(policy, speed_scale=1).guard, server.guard, deftly.connect(server.address).guard)
        assert [guard.step.tolist() for guard in guards] == [[0.01, 0.01]] * 3


def test_run_and_export_clip_act_identically(reach_run, reach_file):
    policies = [deftly.load(reach_run, seed=0), deftly_runtime.load(reach_file, seed=0, realtime=False)]
    actions = [[policy.act({"state": [0, 0, 0.9, 0]}) for _ in range(6)] for policy in policies]
    np.testing.assert_allclose(*actions, atol=1e-4)
    assert 0.02 < actions[0][0][0] <= 0.1 / 4 + 1e-6
    assert deftly.load(reach_run, seed=0, guard=False).act({"state": [0, 0, 0.9, 0]})[0] > 0.05


def test_offline_evaluation_reports_clipped_fraction(reach_run):
    episodes = generate_reach_episodes(1, seed=9)
    episodes[0]["action"] = np.zeros((24, 2), np.float32)
    episodes[0]["action"][10:, 0] = 0.5
    result = deftly.evaluate_on_data(reach_run, episodes, report=False)
    assert [joint.guard_altered_fraction for joint in result.joints] == [pytest.approx(1 / 24), 0]
    assert ("The guard would alter", "4.2% of the recorded actions") in result.format_rows()


def test_non_finite_action_raises_instead_of_being_clipped():
    with pytest.raises(NonFiniteError):
        Guard(build_policy()).limit(np.array([np.inf, 0, 0]), np.zeros(3))


def build_rotation_guard(representation, bound):
    size = {"radians": 1, "quaternion": 4, "rotvec": 3}[representation]
    statistics = DatasetStatistics(
        low=[-bound] * size,
        high=[bound] * size,
        max_step=[0.1] * size,
        max_tracking_error=[0.1] * size,
        measured_by=[None] * size,
        vectors={},
        rotation_dims=[(representation, list(range(size)))],
    )
    return Guard(build_policy(replace(SPEC, actions=DIMS[:1] * size), statistics))


def test_rotations_are_clipped_along_shortest_path():
    angle = build_rotation_guard("radians", np.pi).limit(np.array([-2.9]), np.array([3.1]))
    assert angle == pytest.approx(3.2 - 2 * np.pi)
    previous = Rotation.from_rotvec([3.1, 0, 0])
    target = Rotation.from_rotvec([-2.8, 0, 0])
    for representation, encode, decode in [
        ("quaternion", Rotation.as_quat, Rotation.from_quat),
        ("rotvec", Rotation.as_rotvec, Rotation.from_rotvec),
    ]:
        clipped = decode(build_rotation_guard(representation, 7).limit(encode(target), encode(previous)).astype(float))
        path_length = (clipped.inv() * previous).magnitude() + (clipped.inv() * target).magnitude()
        assert path_length == pytest.approx(2 * np.pi - 5.9, abs=1e-3)


def test_outlier_does_not_widen_limits(tmp_path, quickly):
    episodes = generate_reach_episodes()
    episodes[3]["action"][5, 0] = 40
    deftly.train(episodes, tmp_path, **TINY_OPTIONS | {"steps": 2})
    statistics = deftly.load(tmp_path, compiled=False).dataset_statistics()
    assert 0.9 < statistics.high[0] < 1.25
    assert 0.099 < statistics.max_step[0] < 0.13


def test_fastest_of_few_episodes_is_within_limits(tmp_path, quickly):
    paths = [speed * np.arange(61.0)[:, None] for speed in (0.01, 0.01, 0.01, 0.03)]
    deftly.train([{"state": path[:-1], "action": path[1:]} for path in paths], tmp_path, **TINY_OPTIONS | {"steps": 2})
    assert deftly.load(tmp_path, compiled=False).dataset_statistics().max_step == pytest.approx([0.03], rel=1e-4)
