import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deftly
from deftly.geometry.splines import compute_basis, compute_fit_matrix
from deftly.transforms.waypoints import find_waypoints, replace_with_waypoints
from toys import TINY_OPTIONS, generate_fork_episodes, generate_reach_episodes


def test_chunks_are_splines_except_for_a_discrete_gripper(tmp_path, quickly):
    rng = np.random.default_rng(0)
    gripper = np.float32(np.arange(24) % 2)[:, None]
    episodes = generate_reach_episodes()
    for episode in episodes:
        episode["state"] = np.c_[episode["state"], gripper]
        episode["action"] = np.c_[episode["action"] + rng.normal(0, 0.02, (24, 2)), gripper]
    deftly.train(episodes, tmp_path, **TINY_OPTIONS | {"steps": 200}, spline_control_points=4)
    (chunk,) = deftly.load(tmp_path, seed=0).predict_horizon({"state": [[[0, 0, 0.5, 0, 1], [0, 0, 0.5, 0, 0]]]})
    np.testing.assert_allclose(compute_basis(4, 8) @ compute_fit_matrix(4, 8) @ chunk[:, :2], chunk[:, :2], atol=1e-5)
    assert chunk[-1, 0] > 0.2
    assert chunk[:6, 2].round().tolist() == [0, 1] * 3


@given(st.integers(0, 1000), st.floats(0, 0.5), st.integers(1, 9))
def test_waypoints_approximate_the_path_within_the_tolerance(seed, tolerance, max_interval):
    path = np.random.default_rng(seed).normal(0, 0.2, (30, 2)).cumsum(0)
    indices = find_waypoints(path, tolerance, max_interval)
    interpolated = np.stack([np.interp(np.arange(30), indices, values) for values in path[indices].T], 1)
    assert np.abs(interpolated - path).max() <= tolerance + 1e-9
    assert np.diff(indices).max() <= max_interval


def test_waypoint_policy_commands_the_next_waypoint(tmp_path, quickly):
    ramp = np.r_[0:4, 4, 4, 4][:, None] * 1.0
    assert replace_with_waypoints(ramp, np.array([7]), 0.01, 8).ravel().tolist() == [0, 4, 4, 4, 4, 4, 4]
    options = TINY_OPTIONS | {
        "steps": 300,
        "state_noise": 0,
        "holdout": 0,
        "n_obs": 1,
        "sampler": "euler",
        "sampling_steps": 3,
    }
    deftly.train(generate_fork_episodes(20, 1), tmp_path, **options, waypoints=1, action_kinds="position")
    chunk = deftly.load(tmp_path).predict({"state": np.zeros((1, 1, 2))}, np.zeros((1, 8, 2)))
    # Within half of a step of 1/12. The unprocessed demonstrations command steps 1, 2, 3 and 4.
    assert chunk[0, :, 0] == pytest.approx(np.array([1, 5, 5, 5]) / 12, abs=0.04)
