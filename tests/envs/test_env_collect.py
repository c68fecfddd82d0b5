"""Recording scripted experts: demonstrations, rendered observations, noisy episodes and play data."""

import numpy as np
import pytest

import deftly
from deftly.errors import InputError
from toys import TINY_OPTIONS


def test_task_without_expert_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="no scripted expert"):
        deftly.collect("pusht", tmp_path / "demos")


@pytest.mark.slow
def test_ogbench_demonstration_reaches_recorded_goal_and_trained_policy_evaluates(tmp_path, quickly):
    data = deftly.collect("ogbench/cube-single-v0", tmp_path / "data", episodes=2, workers=1)
    cube_positions = data[0]["state"][:, 19:22]
    goal_position = data[0]["goal"][0, 19:22]
    lift_height = cube_positions[:, 2].max() - cube_positions[0, 2]
    assert np.linalg.norm(cube_positions[-1] - goal_position) < 0.05 < lift_height
    deftly.train(data, tmp_path / "run", **TINY_OPTIONS | {"steps": 2})
    result = deftly.evaluate(tmp_path / "run", "ogbench/cube-single-v0", episodes=1, workers=1, report=False)
    assert (result.successes, result.mean_length) == (0, 200)


def test_metaworld_renders_images_depth_and_point_clouds(tmp_path):
    obs = ["state", "points:256", "corner2:48x64", "topview_depth:32x32"]
    episode = deftly.collect("metaworld/reach-v3", tmp_path, episodes=1, obs=obs)[0]
    assert episode["corner2"].shape[1:] == (48, 64, 3)
    assert np.ptp(episode["corner2"], axis=0).max() > 50
    assert 0.3 < np.median(episode["topview_depth"]) < 3
    for offset in (0, 4):  # the positions of the end effector and of the puck
        distances = np.linalg.norm(episode["points"] - episode["state"][:, None, offset : offset + 3], axis=-1)
        assert distances.min(1).max() < 0.05


def test_noisy_episodes_include_failures_and_termination_flags(tmp_path):
    data = deftly.collect("metaworld/pick-place-v3", tmp_path, episodes=3, noisy=0.34, noise=50, workers=1)
    for key in ("next.success", "next.terminated"):
        assert np.flatnonzero(data.read(key)).tolist() == (data.ends[:2] - 1).tolist()
    assert data.lengths[2] == 500 and np.abs(data[2]["action"]).mean() > 0.9


def test_play_episode_has_full_length_and_single_task_rewards(tmp_path):
    data = deftly.collect("ogbench/cube-single-singletask-task2-v0", tmp_path, episodes=1, play=True)
    cube_positions = data[0]["state"][1:, 19:22] / 10 + [0.425, 0, 0]
    assert data.frames == 1001 and np.count_nonzero(np.diff(cube_positions[:, 2] > 0.08)) > 15
    is_at_goal = np.linalg.norm(cube_positions - [0.5, 0, 0.02], axis=1) <= 0.04
    np.testing.assert_array_equal(data[0]["next.reward"].ravel()[:-1], is_at_goal - 1.0)
    np.testing.assert_array_equal(data[0]["next.success"].ravel()[:-1], is_at_goal)
