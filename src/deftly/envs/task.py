"""The common interface of all simulators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium
import numpy as np

from deftly.errors import require
from deftly.specs import ActionDim, Array

INSTRUCTION_INDEX = "instruction_index"
Observation = dict[str, Array]
Expert = Callable[[Observation], Array]
"""Maps one observation to one action ``(A,)``."""
RewardFunction = Callable[[Observation], dict[str, Array]]
"""Maps an episode's observations ``(T + 1, ...)`` to dataset columns ``(T,)``, such as ``next.reward``."""


@dataclass(frozen=True)
class Task:
    """A simulated task. Every ``env`` argument accepts one, and an `EnvConfig` gives it a name for ``--env``.

    It is sent to worker processes with cloudpickle, so it holds factories, and no environment or expert instances.

    The environment's action space must be a one-dimensional ``Box``. An array observation gets the key ``state``; a
    dict keeps its keys, joined by ``/`` where nested. ``info["is_success"]`` or ``info["success"]`` reports success,
    which ends the episode. The environment must terminate or truncate every other episode itself.

    Example:
        >>> task = Task("pendulum", lambda render: gymnasium.make("Pendulum-v1"), rate=20.0)
        >>> task.get_observation_shapes()
        {'state': (3,)}
    """

    name: str
    """Identifies the task in results, reports and collected datasets."""
    build_env: Callable[[bool], gymnasium.Env]
    """Creates the environment. If the argument is True, its ``render()`` must return an RGB image ``(H, W, 3)``.

    ``reset(seed=)`` must determine the initial state.
    """
    rate: float | None = None
    """The control rate in Hz, or None if unknown."""
    actions: tuple[ActionDim, ...] | None = None
    """The name, unit and kind of each action dimension."""
    build_expert: Callable[[], Expert] | None = None
    """Creates a scripted expert for one episode. `collect` and goal images require it."""
    compute_score: Callable[[Array, bool | None], float] = lambda rewards, success: float(rewards.sum())
    """Maps an episode's rewards ``(T,)`` and success (None if not reported) to its score. Default: the return."""
    trajectory_dims: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The x and y indices into ``state`` of each trajectory that the report plots, by label."""
    observation_aliases: dict[str, str] = field(default_factory=dict)
    """Maps a key of this task's public datasets to a selector, such as ``state[0:2]``, or a key of `render_shapes`."""
    render_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The default shape of each key that the environment's ``render_observation(key, shape)`` renders on request.

    Images are ``(H, W, 3)``, depth maps and masks ``(H, W)``, and point clouds ``(N, 3)``.
    """
    instructions: tuple[str, ...] = ()
    """Paraphrases of the language instruction. `collect` cycles through them, and evaluation defaults to the first."""
    demonstration_task: "Task | None" = None
    """What `collect` records instead of this task. Each episode's final ``state`` is recorded as its ``goal``."""
    play_task: "Task | None" = None
    """What ``collect(play=True)`` records: long episodes in which the expert pursues its own goals."""
    build_reward_function: Callable[[], RewardFunction] | None = None
    """Creates the function with which `collect` relabels episodes, instead of recording the environment's rewards."""
    default_observations: tuple[str, ...] = ()
    """What `collect` records by default. If empty, every observation that a step returns."""
    evaluation_instructions: tuple[str, ...] = ()
    """Only for a task whose goal differs between episodes: another wording of each of `instructions`. The integer
    observation ``instruction_index`` then selects an episode's instruction, for evaluation and for `collect`."""
    build_shifted_env: Callable[[tuple[str, ...], bool], gymnasium.Env] | None = None
    """Like `build_env`, but first takes the values of ``--shift``."""

    def make_env(self, render: bool = False) -> "DictObservationWrapper":
        """Create the environment, with dict observations.

        Args:
            render: Whether ``render()`` will be called.

        Raises:
            InputError: If the action space is not a one-dimensional ``Box``.
        """
        return DictObservationWrapper(self.build_env(render))

    def get_observation_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each observation that every step returns. Creates a temporary environment."""
        with self.make_env() as env:
            observation = env.reset(seed=0)[0]
        return {key: value.shape for key, value in observation.items()}


class EnvConfig(Protocol):
    """A component of the kind ``env``: a frozen dataclass whose fields are the options of a family of tasks.

    If it is registered as ``FAMILY``, then ``--env`` accepts ``FAMILY``, ``FAMILY/NAME``, ``FAMILY(size=3)`` and
    ``FAMILY(size=3)/NAME``. That specifier replaces `Task.name`, so that results and datasets record the options.
    """

    def build_task(self, name: str) -> Task:
        """Return the task `name`, which is the text after the slash, or ``""`` if there is none.

        Raises:
            InputError: If the family has no such task.
        """


class DictObservationWrapper(gymnasium.Wrapper):
    """Converts observations to ``{key: array}``, with a bare array under ``state``, and terminates on success.

    ``info["success"]`` is a bool, or None if the simulator does not report success.
    """

    action_space: Any  # a Box

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        space = env.action_space
        require(
            isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1,
            f"Policies require a continuous action space (a one-dimensional Box), but the environment has {space}.",
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        return _flatten_observation(observation), info

    def step(self, action: Array) -> tuple[Observation, float, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        success = info.get("is_success", info.get("success"))
        if "tasks_to_complete" in info:  # FrankaKitchen
            success = not info["tasks_to_complete"]
        info = info | {"success": None if success is None else bool(success)}
        return _flatten_observation(observation), float(reward), bool(terminated or success), truncated, info

    def render_observations(self, shapes: Mapping[str, tuple[int, ...]]) -> Observation:
        """Render each key of `shapes` in its shape."""
        return {key: self.env.get_wrapper_attr("render_observation")(key, shape) for key, shape in shapes.items()}


def _flatten_observation(observation: Any, key: str = "") -> Observation:
    if isinstance(observation, Mapping):
        parts = (_flatten_observation(value, f"{key}/{name}" if key else name) for name, value in observation.items())
        return {name: value for part in parts for name, value in part.items()}
    value = np.array(observation, ndmin=1)
    return {key or "state": value.astype(np.float32) if value.dtype.kind == "f" else value}
