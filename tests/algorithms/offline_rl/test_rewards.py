import numpy as np
import pytest

import deftly
from deftly.algorithms.config import RewardConfig
from deftly.algorithms.offline_rl.rewards import find_outcomes
from deftly.data.dataset import Dataset
from delayed_reward import POLICY_OPTIONS, generate_demonstrations


def compute_constant_reward_outcomes(n_executed=1, **last_step_flags):
    """Compute the outcomes of two episodes of three steps, with a reward of 1 per step and a discount of 0.5."""
    episodes = [
        {"action": np.zeros(3), "next.reward": np.array([1, 1, 1 + 1e-9])}
        | {key.replace("_", "."): np.array([0, 0, flags[index]]) for key, flags in last_step_flags.items()}
        for index in range(2)
    ]
    return find_outcomes(Dataset.from_episodes(episodes), RewardConfig("idql", discount=0.5), n_executed)


def compute_episode_outcomes(rewards, terminal=None, **flag_columns):
    """Compute the outcomes of chunks of two steps in one episode, with a discount of 0.5."""
    columns = {"action": np.zeros(len(rewards)), "rewards": np.array(rewards, float)} | flag_columns
    return find_outcomes(Dataset.from_episodes([columns]), RewardConfig("idql", discount=0.5, terminal=terminal), 2)


@pytest.mark.parametrize(
    "flags", [{"terminals": (1, 0)}, {"next_terminated": (1, 0)}, {"next_done": (1, 1), "timeouts": (0, 1)}]
)
def test_terminal_ends_the_return_and_timeout_does_not(flags):
    outcomes = compute_constant_reward_outcomes(**flags)
    np.testing.assert_allclose(outcomes.returns / 5, [1.75, 1.5, 1, 2, 2, 2])
    assert outcomes.valid_frames.tolist() == [0, 1, 2, 3, 4]
    assert outcomes.discounts[outcomes.valid_frames].tolist() == [0.5, 0.5, 0, 0.5, 0.5]
    chunked = compute_constant_reward_outcomes(2, **flags)
    assert chunked.valid_frames.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(chunked.rewards[:4] / 5, [1.5, 1.5, 1, 1.5])
    assert chunked.discounts[:4].tolist() == [0.25, 0, 0, 0.25]


def test_done_without_a_timeout_flag_is_not_a_terminal():
    assert compute_constant_reward_outcomes(next_done=(1, 1)).discounts.all()


def test_success_has_the_return_of_an_endless_maximum_reward():
    outcomes = compute_constant_reward_outcomes(next_success=(1, 0))
    assert not outcomes.discounts[2]
    np.testing.assert_allclose(outcomes.returns[:3], outcomes.returns[3:])


@pytest.mark.parametrize("flag_columns", [{}, {"dones": [0, 0, 0, 1]}])
def test_sparse_final_reward_is_a_terminal(flag_columns):
    outcomes = compute_episode_outcomes([0, 0, 0, 1], **flag_columns)
    assert outcomes.valid_frames.tolist() == [0, 1, 2, 3]
    assert outcomes.rewards.tolist() == [0, 0, 5, 10]
    assert outcomes.discounts.tolist() == [0.25, 0.25, 0, 0]
    assert outcomes.returns.tolist() == [1.25, 2.5, 5, 10]


@pytest.mark.parametrize(
    ("rewards", "options", "expected"),
    [
        ([0, 0, 0, 1], {"timeouts": [0, 0, 0, 1]}, [0, 0, 2.5, 7.5]),
        ([0, 0, 0, 1], {"terminal": "none"}, [0, 0, 2.5, 7.5]),
        ([0, 0.2, 0.4, 1], {"dones": [0, 0, 0, 1]}, [0.5, 2, 4.5, 7.5]),
    ],
)
def test_new_reward_at_a_timeout_is_sampled_and_repeats(rewards, options, expected):
    outcomes = compute_episode_outcomes(rewards, **options)
    assert outcomes.valid_frames.tolist() == [0, 1, 2, 3]
    assert outcomes.discounts.tolist() == [0.25] * 4
    np.testing.assert_allclose(outcomes.rewards, expected)
    np.testing.assert_allclose(outcomes.returns, outcomes.rewards + 0.25 * outcomes.returns[[2, 3, 3, 3]])


def test_padding_row_for_the_final_observation_is_not_sampled():
    assert compute_episode_outcomes([-3, -2, -1, 0]).valid_frames.tolist() == [0, 1]
    assert compute_episode_outcomes([0, 0, 5, 1], terminals=[0, 0, 1, 0]).valid_frames.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("modify_episode", "options", "message"),
    [
        (lambda episode: episode.pop("rewards"), {}, "needs rewards"),
        (lambda episode: episode["rewards"].fill(np.nan), {}, "not finite in episode 0, frame 0"),
        (lambda episode: episode["rewards"].fill(0), {"terminal": "none"}, "always 0"),
        (lambda episode: episode.update(other_reward=episode["rewards"]), {}, "several rewards"),
        (lambda episode: None, {"value_weight": 2}, "idql has no option --value-weight"),
        (lambda episode: None, {"sampler": "ddpm"}, "deterministic sampler"),
    ],
)
def test_invalid_rewards_and_options_are_rejected_before_writing(modify_episode, options, message, tmp_path):
    episodes = generate_demonstrations(10)
    for episode in episodes:
        modify_episode(episode)
    with pytest.raises(deftly.InputError, match=message):
        deftly.train(episodes, tmp_path / "run", recipe="idql", **POLICY_OPTIONS, **options)
    assert not (tmp_path / "run").exists()
