"""OGBench's scene, with goals that require five to seven skills. No demonstration has more than four."""

from dataclasses import replace

import gymnasium
import numpy as np

from deftly.envs.ogbench import build_ogbench_task

MIN_SKILL_COUNT = 5


def sample_task_info(simulator, seed):
    rng = np.random.default_rng([seed, 5])
    while True:
        # Both arrays are indexed by (initial or goal state, drawer or window).
        is_unlocked, is_open = rng.integers(2, size=(2, 2, 2))
        moves_cube = rng.integers(2)
        cube_positions = rng.uniform(*simulator._object_sampling_bounds, (2, 2))
        slide_counts = is_open[0] != is_open[1]
        press_counts = np.where(slide_counts & ~is_unlocked.any(0), 2, is_unlocked[0] != is_unlocked[1])
        skill_count = slide_counts.sum() + press_counts.sum() + moves_cube
        if skill_count >= MIN_SKILL_COUNT and np.linalg.norm(cube_positions[0] - cube_positions[1]) > 0.08:
            return {"task_name": "chain"} | {
                name: {
                    "block_xyzs": np.array([[*cube_positions[index * moves_cube], 0.02]]),
                    "button_states": is_unlocked[index],
                    "drawer_pos": -0.16 * is_open[index, 0],
                    "window_pos": 0.2 * is_open[index, 1],
                }
                for index, name in enumerate(["init", "goal"])
            }


class SkillChainWrapper(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        self.unwrapped.task_infos = [sample_task_info(self.unwrapped, seed)] * 5
        return self.env.reset(seed=seed, options=options)


def _build_env(render):
    return SkillChainWrapper(build_ogbench_task("scene-v0").build_env(render))


def create_skill_chain_task():
    return replace(build_ogbench_task("scene-v0"), name="scene-chains", build_env=_build_env)
