"""Push-T (Chi et al. 2023): push a T-shaped block onto its outline within 300 steps."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import gymnasium

from deftly.envs.task import Task
from deftly.errors import require, require_extra
from deftly.registry import register_component
from deftly.specs import ActionDim, Array


class _PushTWrapper(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._cached_pose: Any = None
        self._goal_geometry: Any = None
        self.unwrapped._get_coverage = self._compute_coverage  # type: ignore[attr-defined]

    def _compute_coverage(self) -> float:
        """Return the simulator's coverage. Caching the geometry that has not moved saves half the time of a step."""
        from gym_pusht.envs.pusht import pymunk_to_shapely

        simulator: Any = self.unwrapped
        block = simulator.block
        if self._goal_geometry is None:
            self._goal_geometry = pymunk_to_shapely(simulator.get_goal_pose_body(simulator.goal_pose), block.shapes)
        if (pose := (block.position, block.angle)) != self._cached_pose:
            self._cached_pose = pose
            self._cached_coverage = (
                self._goal_geometry.intersection(pymunk_to_shapely(block, block.shapes)).area / self._goal_geometry.area
            )
        return self._cached_coverage

    def render_observation(self, key: str, shape: tuple[int, ...]) -> Array:
        simulator: Any = self.unwrapped
        simulator.observation_height, simulator.observation_width = shape[:2]
        return simulator._render()  # as for the simulator's pixel observations


def _build_env(render: bool) -> gymnasium.Env:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    with warnings.catch_warnings(action="ignore"):  # pygame imports the deprecated pkg_resources
        env = gymnasium.make(
            "gym_pusht:gym_pusht/PushT-v0",
            obs_type="state",
            disable_env_checker=True,
            visualization_width=256,
            visualization_height=256,
        )
    return _PushTWrapper(env)


def build_pusht_task() -> Task:
    require_extra("gym_pusht", "pusht")
    return Task(
        name="pusht",
        build_env=_build_env,
        rate=10.0,
        actions=(ActionDim("x", "px", "position"), ActionDim("y", "px", "position")),
        compute_score=lambda rewards, success: float(rewards.max()),
        observation_aliases={
            "agent_pos": "state[0:2]",
            "observation.state": "state[0:2]",
            "observation.environment_state": "state[2:5]",
            "observation.image": "img",
        },
        render_shapes={"img": (96, 96, 3)},
        instructions=("push the T-shaped block onto its outline",),
        trajectory_dims={"pusher": (0, 1), "block": (2, 3)},
    )


@register_component("env", "pusht")
@dataclass(frozen=True)
class PushTConfig:
    """``state`` is the pusher's x and y, then the block's x, y and angle, in pixels and radians."""

    def build_task(self, name: str) -> Task:
        require(not name, f"Unknown Push-T task {name!r}. Specify pusht without a task name.")
        return build_pusht_task()
