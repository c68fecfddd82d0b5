"""Steps SO-101 environments for a process in another Python environment: JSON lines in, .npz archives out."""

import io
import json
import os
import sys

import numpy as np

from deftly.envs.registry import find_task
from deftly.envs.rendering import get_rendering_variables
from deftly.envs.rollout import get_episode_seeds

os.environ.update(get_rendering_variables())
task = find_task(sys.argv[1])
envs = {}
for request in map(json.loads, sys.stdin):
    env = envs[request["slot"]] = envs.get(request["slot"]) or task.make_env()
    if "action" in request:
        action = np.clip(request["action"], env.action_space.low, env.action_space.high)
        observation, _, terminated, truncated, info = env.step(action)
        reply = {"state": observation["state"], "done": terminated or truncated, "success": info["success"]}
    else:
        (seed,) = get_episode_seeds("evaluate", int(sys.argv[2]), 1, request["episode"])
        reply = {"state": env.reset(seed=seed)[0]["state"], "done": False, "success": False}
    buffer = io.BytesIO()
    np.savez(buffer, **reply, **(env.render_observations(task.render_shapes) if request["render"] else {}))
    sys.stdout.buffer.write(buffer.tell().to_bytes(8) + buffer.getvalue())
    sys.stdout.buffer.flush()
