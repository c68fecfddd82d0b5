"""OGBench (Park et al. 2025): five fixed evaluation goals, and oracle policies that reach random goals."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from deftly.envs.task import Expert, Observation, RewardFunction, Task
from deftly.errors import require_choice, require_extra
from deftly.registry import register_component
from deftly.specs import ActionDim, Array

_ACTIONS = (*(ActionDim(name, "normalised", "delta") for name in ("dx", "dy", "dz", "dyaw", "dgrip")),)
_MAX_TARGETS = {"cube-single": 1, "cube-double": 2, "cube-triple": 3, "cube-quadruple": 4, "scene": 4, "puzzle": 4}
"""The maximum number of targets in one demonstration, by task name prefix."""
_STACK_PROBABILITY_RANGES = {
    "single": (0.0, 0.0),
    "double": (0.0, 0.25),
    "triple": (0.05, 0.35),
    "quadruple": (0.1, 0.5),
}
"""Each episode of OGBench's play data samples from this range its probability of stacking a cube on another."""


@contextmanager
def _seed_global_rng(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator, which OGBench samples from, and restore its state on exit."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)


def _make_env(name: str, **options: Any) -> gymnasium.Env:
    import ogbench  # noqa: F401  (registers the ids)

    env = gymnasium.make(name, disable_env_checker=True, **options)
    # `action_space` is a property that returns a new, unseeded space, which OGBench samples to settle the goal state.
    simulator = env.unwrapped
    simulator.__class__ = type(type(simulator).__name__, (type(simulator),), {"action_space": simulator.action_space})
    return env


class _EvaluationEnv(gymnasium.Wrapper):
    """Consecutive evaluation seeds cycle through the five goals."""

    def __init__(self, name: str, render: bool) -> None:
        super().__init__(_make_env(name))
        self.goal: dict[str, Array] = {}
        self.has_goal = "singletask" not in name

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        simulator: Any = self.unwrapped
        simulator.action_space.seed(seed)
        with _seed_global_rng(seed or 0):
            state, info = self.env.reset(seed=seed, options={"task_id": (seed or 0) // 2 % simulator.num_tasks + 1})
        self.goal = {"goal": info["goal"]} if self.has_goal else {}
        return {"state": state} | self.goal, info

    def step(self, action: Array) -> tuple[Any, Any, bool, bool, dict]:
        state, *step_result = self.env.step(action)
        return {"state": state} | self.goal, *step_result  # type: ignore[return-value]


class _DemonstrationEnv(gymnasium.Wrapper):
    """The oracles reach up to `max_targets` random targets from a random state. ``oracle`` is their next action."""

    def __init__(self, name: str, max_targets: int, render: bool) -> None:
        from ogbench.manipspace.oracles.plan import button_plan, cube_plan, drawer_plan, window_plan

        super().__init__(_make_env(name, mode="data_collection", terminate_at_goal=False, max_episode_steps=1001))
        self.max_targets = max_targets
        self.oracles = {
            "cube": cube_plan.CubePlanOracle(env=self.env),
            "button": button_plan.ButtonPlanOracle(env=self.env, gripper_always_closed="puzzle" in name),
            "drawer": drawer_plan.DrawerPlanOracle(env=self.env),
            "window": window_plan.WindowPlanOracle(env=self.env),
        }

    def _reset_oracle(self, state: Array, info: dict) -> None:
        self.oracle = self.oracles[info["privileged/target_task"]]
        with _seed_global_rng(int(self.np_random.integers(2**32))):
            self.oracle.reset(state, info)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        state, info = self.env.reset(seed=seed)
        self.remaining_targets = self.np_random.integers(self.max_targets) + 1
        self._reset_oracle(state, info)
        return {"state": state, "oracle": self.oracle.select_action(state, info)}, {}

    def step(self, action: Array) -> tuple[Any, Any, bool, bool, dict]:
        state, reward, _, truncated, info = self.env.step(action)
        failed = self.oracle.done and not info["success"]
        self.remaining_targets -= self.oracle.done
        if self.oracle.done and self.remaining_targets:
            state, info = self.env.get_wrapper_attr("set_new_target")()
            self._reset_oracle(state, info)
        observation = {"state": state, "oracle": self.oracle.select_action(state, info)}
        return observation, reward, failed, truncated, {"success": not (self.remaining_targets or failed)}


class _PlayEnv(_DemonstrationEnv):
    """OGBench's protocol for play data: consecutive targets for 1,001 steps, whether they are reached or not."""

    def __init__(self, name: str, render: bool) -> None:
        super().__init__(name, 1, render)
        self.stack_probability_range = next(
            (bounds for size, bounds in _STACK_PROBABILITY_RANGES.items() if size in name), (0.5, 0.5)
        )

    def _build_observation(self, state: Array, info: dict) -> Observation:
        reward_inputs = {key: info[key] for key in ("qpos", "button_states") if key in info}
        return {"state": state, "oracle": self.oracle.select_action(state, info)} | reward_inputs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        state, info = self.env.reset(seed=seed)
        self.stack_probability = self.np_random.uniform(*self.stack_probability_range)
        self._reset_oracle(state, info)
        return self._build_observation(state, info), {}

    def step(self, action: Array) -> tuple[Any, Any, bool, bool, dict]:
        state, _, _, truncated, info = self.env.step(action)
        if self.oracle.done:
            self._reset_oracle(*self.env.get_wrapper_attr("set_new_target")(p_stack=self.stack_probability))
        return self._build_observation(state, info), 0.0, False, truncated, {}


def _build_reward_function(name: str) -> RewardFunction:
    """Relabel with OGBench's rewards: of the single task that `name` specifies, or else of all five tasks."""
    from ogbench.relabel_utils import relabel_dataset

    task_ids = {f"task{number}.": name.replace("-v0", f"-singletask-task{number}-v0") for number in range(1, 6)}
    envs = {prefix: _make_env(env_id) for prefix, env_id in ({"": name} if "singletask" in name else task_ids).items()}

    def compute_rewards(observations: Observation) -> dict[str, Array]:
        columns: dict[str, Array] = {}
        dataset = {key: values[1:] for key, values in observations.items()}
        for prefix, env in envs.items():
            with _seed_global_rng(0):
                relabel_dataset(name, env, dataset)
            columns |= {f"next.{prefix}reward": dataset["rewards"], f"next.{prefix}success": dataset["masks"] == 0}
        return columns

    return compute_rewards


def _build_expert() -> Expert:
    return lambda observation: observation["oracle"]


def build_ogbench_task(name: str) -> Task:
    require_extra("ogbench", "ogbench")
    import ogbench  # noqa: F401  (registers the ids)

    ids = [key for key, spec in gymnasium.registry.items() if str(spec.entry_point).startswith("ogbench.manipspace")]
    if name not in ids:
        require_choice("OGBench task", name, [env_id for env_id in ids if "singletask" not in env_id])
    task = Task(
        f"ogbench/{name}",
        partial(_EvaluationEnv, name),
        rate=20.0,
        actions=_ACTIONS,
        compute_score=lambda _, success: float(bool(success)),
    )
    max_targets = next((count for prefix, count in _MAX_TARGETS.items() if name.startswith(prefix)), None)
    if max_targets is None:
        return task
    base_name = re.sub(r"-singletask(-task\d)?", "", name)
    play_task = replace(
        task,
        build_env=partial(_PlayEnv, base_name),
        build_expert=_build_expert,
        build_reward_function=partial(_build_reward_function, name),
    )
    demonstration_task = replace(
        task, build_env=partial(_DemonstrationEnv, name, max_targets), build_expert=_build_expert
    )
    return replace(task, demonstration_task=demonstration_task if base_name == name else None, play_task=play_task)


@register_component("env", "ogbench")
@dataclass(frozen=True)
class OGBenchConfig:
    """``state`` is OGBench's observation. ``goal`` is its ``info["goal"]``, or in demonstrations the final state."""

    def build_task(self, name: str) -> Task:
        return build_ogbench_task(name)
