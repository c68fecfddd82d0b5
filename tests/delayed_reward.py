"""A three-step task in which the action with the higher immediate reward has the lower return.

A negative action earns `IMMEDIATE_REWARD` at once. A positive action earns nothing at once, but if both of the first
two actions are positive, the third step earns `DELAYED_REWARD`, whatever its action. That is a success. The state is
an irrelevant random number, the step index, and the number of positive actions so far.

Worker processes import this module, so it does not import torch.
"""

import gymnasium
import numpy as np

EPISODE_LENGTH = 3
IMMEDIATE_REWARD = 0.15
DELAYED_REWARD = 1.0
POSITIVE_ACTION_PROBABILITY = 0.4
"""In the demonstrations, of which 16% therefore succeed."""
DELAYED_REWARD_ENV = "toys/DelayedReward-v0"
POLICY_OPTIONS = {"n_obs": 1, "horizon": 1, "n_executed": 1, "relative": "none", "width": 32}
"""With chunks of one action, no chunk or plan spans both a decision and its delayed reward."""


def sample_initial_states(rng, count):
    return np.c_[rng.normal(size=count), np.zeros((count, 2))]


def compute_transitions(states, actions):
    """Return the next states ``(B, 3)``, rewards ``(B,)`` and success flags ``(B,)`` for `actions` ``(B,)``."""
    context, step_index, positive_count = states.T
    is_last_step = step_index == EPISODE_LENGTH - 1
    is_success = positive_count == EPISODE_LENGTH - 1
    rewards = np.where(is_last_step, DELAYED_REWARD * is_success, IMMEDIATE_REWARD * (actions <= 0))
    return np.c_[context, step_index + 1, positive_count + (actions > 0)], rewards, is_success


def simulate_episodes(select_actions, count, seed):
    """Return `count` episodes, in which `select_actions` maps states ``(B, 3)`` to actions ``(B,)``."""
    states = sample_initial_states(np.random.default_rng(seed), count)
    steps = []
    for _ in range(EPISODE_LENGTH):
        actions = select_actions(states)
        next_states, rewards, _ = compute_transitions(states, actions)
        steps.append(np.c_[states, actions, rewards])
        states = next_states
    terminals = np.arange(EPISODE_LENGTH) == EPISODE_LENGTH - 1
    return [
        {"state": rows[:, :3], "action": rows[:, 3:4], "rewards": rows[:, 4], "terminals": terminals}
        for rows in np.stack(steps, 1, dtype=np.float32)
    ]


def generate_demonstrations(count=200):
    """Return episodes whose actions are near 1 or -1, independently of the state."""
    rng = np.random.default_rng(0)

    def sample_actions(states):
        return rng.normal(np.where(rng.random(len(states)) < POSITIVE_ACTION_PROBABILITY, 1, -1), 0.1)

    return simulate_episodes(sample_actions, count, seed=1)


def measure_success_rate(policy):
    policy.reset(seed=0)
    episodes = simulate_episodes(lambda states: policy.predict({"state": states[:, None]})[:, 0, 0], 200, seed=2)
    return np.mean([episode["rewards"][-1] == DELAYED_REWARD for episode in episodes])


class DelayedReward(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (3,), np.float64)
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.states = sample_initial_states(self.np_random, 1)
        return self.states[0], {}

    def step(self, action):
        self.states, rewards, is_success = compute_transitions(self.states, action)
        is_terminal = bool(self.states[0, 1] == EPISODE_LENGTH)
        return self.states[0], float(rewards[0]), is_terminal, False, {"is_success": bool(is_success[0])}


gymnasium.register(DELAYED_REWARD_ENV, "delayed_reward:DelayedReward")
