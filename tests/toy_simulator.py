"""Toy Gymnasium environments. Worker processes import this module, so it does not import torch."""

import gymnasium
import numpy as np

import scenes


def step_toward(position, goal):
    return position + np.clip(goal - position, -0.1, 0.1)


class Reach(gymnasium.Env):
    """A point must reach a goal. The observation is its position, then the goal; the action is a target position."""

    observation_space = gymnasium.spaces.Box(-2, 2, (4,), np.float64)
    action_space = gymnasium.spaces.Box(-2, 2, (2,))
    dt = 0.05

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 2))
        return np.r_[self.position, self.goal], {}

    def step(self, action):
        self.position = step_toward(self.position, action)
        distance = np.linalg.norm(self.position - self.goal)
        return np.r_[self.position, self.goal], -distance, False, False, {"is_success": distance < 0.1}


class Bandit(gymnasium.Env):
    """A one-step episode, which succeeds if the action is within 0.5 of 1."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,), np.float64)
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([self.np_random.normal(), 0]), {}

    def step(self, action):
        return (
            np.zeros(2),
            float(np.exp(-((action[0] - 1) ** 2))),
            True,
            False,
            {"is_success": abs(action[0] - 1) < 0.5},
        )


class SpotLocalization(gymnasium.Env):
    """A one-step episode. The reward is minus the distance between the action and the spot in the image."""

    action_space = gymnasium.spaces.Box(-2, 2, (2,))

    def __init__(self, render):
        pass

    def reset(self, *, seed=None, options=None):
        self.spot = scenes.sample_positions(1, seed)[0]
        return {"image": scenes.render_image(self.spot)}, {}

    def step(self, action):
        return {"image": scenes.render_image(self.spot)}, -np.linalg.norm(action - self.spot), True, False, {}
