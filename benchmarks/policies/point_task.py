"""A small reaching task that every kind of policy can be trained on. Workers import it, so it imports no torch."""

import gymnasium
import numpy as np

import deftly

STATE = "observation.state"
IDENTITY_QUATERNION = (0.0, 0.0, 0.0, 1.0)
MAX_STEP = 0.1
EPISODE_LENGTH = 16


class PointEnv(gymnasium.Env):
    """A point in space must reach a goal. The action is a target position, followed by an orientation if `has_pose`."""

    def __init__(self, has_pose):
        self.has_pose = has_pose
        self.action_space = gymnasium.spaces.Box(-2, 2, (7 if has_pose else 3,))

    def _observe(self):
        columns, rows = np.meshgrid(np.linspace(-1, 1, 16), np.linspace(-1, 1, 16))
        spots = [np.exp(-8 * ((columns - x) ** 2 + (rows - y) ** 2)) for x, y, _ in (self.position, self.goal)]
        camera = (255 * np.stack([*spots, 0 * rows], -1)).astype(np.uint8)
        return {STATE: self.position.astype("f4"), "goal": self.goal.astype("f4"), "camera": camera}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.5, 0.5, (2, 3))
        self.step_count = 0
        return self._observe(), {}

    def step(self, action):
        self.position = self.position + np.clip(action[:3] - self.position, -MAX_STEP, MAX_STEP)
        self.step_count += 1
        distance = np.linalg.norm(self.position - self.goal)
        return self._observe(), -distance, False, self.step_count >= EPISODE_LENGTH, {"is_success": distance < 0.1}


def build_task(has_pose=False):
    return deftly.Task("point", lambda render: PointEnv(has_pose), rate=10.0, instructions=("reach the goal",))


def record_episodes(episode_count, seed=0, has_pose=False, instruction="reach the goal"):
    """Return episodes of a slightly noisy expert, with rewards."""
    env = PointEnv(has_pose)
    rng = np.random.default_rng(seed)
    episodes = []
    for _ in range(episode_count):
        observation, _ = env.reset(seed=int(rng.integers(2**30)) * 2)
        rows = []
        for _ in range(EPISODE_LENGTH):
            action = env.position + np.clip(env.goal - env.position + rng.normal(0, 0.005, 3), -MAX_STEP, MAX_STEP)
            if has_pose:
                quaternion = IDENTITY_QUATERNION + rng.normal(0, 0.02, 4)
                action = np.r_[action, quaternion / np.linalg.norm(quaternion)]
            row = observation | {"action": action.astype("f4")}
            observation, reward, *_ = env.step(action)
            rows.append(row | {"rewards": np.float32(reward)})
        episodes.append({key: np.stack([row[key] for row in rows]) for key in rows[0]} | {"task": instruction})
    return episodes
