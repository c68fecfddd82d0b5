"""Renders videos by replaying recorded actions in the simulator."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from deftly.devices import get_usable_core_count
from deftly.envs.rendering import NoRendererError, get_rendering_variables
from deftly.envs.rollout import Rollout
from deftly.envs.task import Task
from deftly.envs.workers import map_in_order, open_worker_pool
from deftly.reports.video import encode_video

MAX_FRAMES = 150
MAX_FPS = 20


def _render_video(task: Task, rollout: Rollout) -> bytes:
    rate = task.rate or MAX_FPS
    stride = max(math.ceil(rate / MAX_FPS), math.ceil(len(rollout.actions) / MAX_FRAMES))
    with task.make_env(render=True) as env:
        env.reset(seed=rollout.seed)
        frames = [np.array(env.render())]
        for step, action in enumerate(rollout.actions, start=1):
            env.step(action)
            if step % stride == 0 or step == len(rollout.actions):
                frames.append(np.array(env.render()))
    return encode_video(frames, max(round(rate / stride), 1))


def render_videos(task: Task, rollouts: Sequence[Rollout]) -> list[bytes]:
    """Return an MP4 file of each rollout, at real-time speed.

    Worker processes render them, because a missing or broken OpenGL driver can abort its process.

    Raises:
        NoRendererError: If rendering fails.
    """
    with open_worker_pool(min(len(rollouts), get_usable_core_count()), None, **get_rendering_variables()) as pool:
        try:
            return list(map_in_order(pool, partial(_render_video, task), rollouts, len(rollouts)))
        except Exception as error:  # each OpenGL backend raises different exception types
            raise NoRendererError(f"{type(error).__name__}: {str(error).partition('\n')[0]}") from error
