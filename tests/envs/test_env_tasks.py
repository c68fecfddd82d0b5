"""The built-in environments: seeding, rewards and symmetry."""

import importlib.util

import gymnasium
import numpy as np
import pytest

from deftly.data.symmetry import apply_symmetry
from deftly.envs.registry import find_task
from deftly.recipes.catalog import RECIPES

REQUIRES_ROBOSUITE = pytest.mark.skipif(not importlib.util.find_spec("robosuite"), reason="robosuite is not installed")


@pytest.mark.parametrize(
    "name",
    [
        "ogbench/cube-single-v0",
        "AdroitHandDoor-v1",
        "FrankaKitchen-v1",
        "FetchPush-v4",
        pytest.param("robosuite/Lift", marks=REQUIRES_ROBOSUITE),
    ],
)
def test_seed_determines_initial_state_and_zero_action_does_not_succeed(name):
    with find_task(name).make_env() as env:
        states = [np.concatenate([value.ravel() for value in env.reset(seed=seed)[0].values()]) for seed in (1, 3, 1)]
        assert env.step(np.zeros(env.action_space.shape, np.float32))[4]["success"] is False
    np.testing.assert_allclose(states[0], states[2], atol=1e-5)
    assert np.abs(states[0] - states[1]).max() > 1e-4


def test_metaworld_initial_state_depends_only_on_seed():
    with find_task("metaworld/pick-place-v3").make_env() as env:
        expected = env.reset(seed=5)[0]["state"]
        other_state = env.reset(seed=6)[0]["state"]
        env.step(np.ones(4))
        assert np.array_equal(env.reset(seed=5)[0]["state"], expected)
    assert not np.array_equal(expected, other_state)


def simulate_pusht(initial_state, actions):
    with find_task("pusht").make_env() as env:
        env.reset(seed=0)
        simulator = env.unwrapped
        simulator.agent.position = tuple(initial_state[:2])
        simulator.block.angle = initial_state[4]
        simulator.block.position = tuple(initial_state[2:4])
        steps = [env.step(action) for action in actions]
    return np.array([step[0]["state"] for step in steps]), [step[1] for step in steps]


def test_pusht_recipe_symmetry_holds_in_simulator():
    (symmetry,) = RECIPES["pusht-state"].features.symmetries
    initial_state = np.array([150.0, 300, 250, 240, 0.5])
    actions = np.linspace([160, 300], [260, 290], 10)
    states, rewards = simulate_pusht(initial_state, actions)
    mirrored = apply_symmetry(symmetry, {"state": np.r_[[initial_state], states], "action": actions})
    mirrored_states, mirrored_rewards = simulate_pusht(mirrored["state"][0], mirrored["action"])
    assert np.abs(states[-1, 2:4] - initial_state[2:4]).max() > 10
    assert mirrored_states == pytest.approx(mirrored["state"][1:], abs=0.5)
    assert mirrored_rewards == pytest.approx(rewards, abs=0.01)


def test_pusht_rewards_match_unwrapped_simulator():
    env = find_task("pusht").make_env()
    reference_env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", disable_env_checker=True)
    reward_pairs = []
    for seed in range(3):
        state = env.reset(seed=seed)[0]["state"]
        reference_env.reset(seed=seed)
        for action in np.linspace(state[2:4], [256, 256], 40, dtype=np.float32):
            reward_pairs.append((env.step(action)[1], reference_env.step(action)[1]))
    np.testing.assert_allclose(*np.transpose(reward_pairs), atol=1e-12)
    assert len(set(reward_pairs)) > 10
