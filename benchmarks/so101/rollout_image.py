"""Render the README's image: a pick-place run's first evaluation episodes, one without a shift and one under each."""

import os

import numpy as np
from PIL import Image

import deftly
from benchmarks.common import build_parser
from deftly.envs.registry import find_task, shift_task
from deftly.envs.rendering import get_rendering_variables
from deftly.envs.rollout import get_episode_seeds
from deftly.envs.shifts import SHIFTS

args = build_parser(__doc__, "run", "image_path").parse_args()
os.environ.update(get_rendering_variables())
policy = deftly.load(args.run)
columns = []
for shifts, seed in zip([[], *([shift] for shift in SHIFTS)], get_episode_seeds("evaluate", 0, 5), strict=True):
    task = shift_task(find_task("so101/pick-place"), shifts)
    env = task.make_env()
    policy.reset(seed)
    observation = env.reset(seed=seed)[0]
    frames = []
    done = False
    while not done:
        action = policy.act({"state": observation["state"]} | env.render_observations(task.render_shapes))
        observation, _, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        if done or (not frames and observation["object_poses"][2] > 0.025):  # the end, and the start of the lift
            frames.append(env.render_observations({"front": (480, 640, 3)})["front"][:400, 50:590])
    print(shifts, "success" if info["success"] else "failure")
    columns.append(np.pad(np.vstack([frames[0], frames[-1]]), ((0, 0), (4, 4), (0, 0)), constant_values=255))
Image.fromarray(np.hstack(columns)).reduce(2).save(args.image_path, quality=85)
