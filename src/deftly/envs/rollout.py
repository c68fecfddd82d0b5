"""The rollout loop: runs episodes in batches, on all cores."""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, Protocol

import numpy as np

from deftly.devices import get_usable_core_count
from deftly.envs.render_config import NO_RENDERING, RenderConfig
from deftly.envs.rendering import get_rendering_variables
from deftly.envs.task import DictObservationWrapper, Observation, Task
from deftly.envs.workers import map_in_order, open_worker_pool
from deftly.errors import require_range
from deftly.specs import Array

BATCH_SIZE = 10
"""The number of episodes that step together. It is constant, so that results do not depend on the core count."""
MAX_BATCH_SIZE = 25
MAX_EPISODES = 100_000


class Actor(Protocol):
    """A policy or an expert that acts in a batch of episodes."""

    def create_episode_state(self, seed: int) -> Any:
        """Return the actor's state for a new episode. `chunks` receives it in `episode_states`."""

    def predict_chunks(
        self, histories: Sequence[Sequence[Observation]], episode_states: Sequence[Any]
    ) -> Sequence[Array]:
        """Return each episode's next actions ``(n, A)``, given all of its observations so far."""


@dataclass(frozen=True)
class Rollout:
    """One episode of T steps."""

    seed: int
    observations: Observation
    """``(T + 1, ...)``: the initial observation, then the one after each action."""
    actions: Array
    """``(T, A)``, as executed: clipped to the action space."""
    rewards: Array
    """``(T,)``."""
    success: bool | None
    """None if the simulator does not report success."""
    score: float
    terminated: bool
    """Whether the episode reached a terminal state, as opposed to a step limit."""
    log: Any = None
    """The attribute ``log`` of the actor's episode state, if it has one."""


def get_episode_seeds(purpose: Literal["collect", "evaluate"], seed: int, count: int, skip: int = 0) -> list[int]:
    """Return `count` distinct simulator seeds, after the first `skip` of the sequence that `seed` determines.

    Seeds for collection are even and seeds for evaluation are odd, so the two sets are disjoint.
    """
    require_range("seed", seed, 0, 2**32 - 1)
    offset = int(np.random.SeedSequence(seed).generate_state(1)[0])
    return [(offset + index) % 2**30 * 2 + (purpose == "evaluate") for index in range(skip, skip + count)]


class _Episode:
    def __init__(self, env: DictObservationWrapper, seed: int, render_config: RenderConfig, goals: Observation) -> None:
        self.env = env
        self.seed = seed
        self.render_config = render_config
        self.goals = goals
        observation = env.reset(seed=seed)[0]
        self.recorded_keys = [*observation, *(render_config.shapes if render_config.history_length is None else ())]
        self.observations = [observation | env.render_observations(render_config.shapes) | goals]
        self.actions: list[Array] = []
        self.rewards: list[float] = []
        self.success: bool | None = None
        self.terminated = False
        self.done = False

    def execute_chunk(self, chunk: Array) -> None:
        space = self.env.action_space
        history_length = self.render_config.history_length
        for step, action in enumerate(np.clip(chunk, space.low, space.high).astype(np.float32)):
            observation, reward, self.terminated, truncated, info = self.env.step(action)
            self.success = info["success"]
            self.done = self.terminated or truncated
            # Rendering dominates the cost, so frames that the actor does not read are skipped.
            if history_length is None or (len(chunk) - step <= history_length and not self.done):
                observation |= self.env.render_observations(self.render_config.shapes)
            self.observations.append(observation | self.goals)
            if history_length and len(self.observations) > history_length:
                for key in self.render_config.shapes:
                    self.observations[-1 - history_length].pop(key, None)
            self.actions.append(action)
            self.rewards.append(reward)
            if self.done:
                return

    def to_rollout(self, task: Task, log: Any) -> Rollout:
        observations = {
            key: np.stack([observation[key] for observation in self.observations]) for key in self.recorded_keys
        }
        rewards = np.array(self.rewards)
        score = task.compute_score(rewards, self.success)
        return Rollout(
            self.seed, observations, np.stack(self.actions), rewards, self.success, score, self.terminated, log
        )


class _BatchRunner:
    """Runs batches of episodes. It reuses its environments, because some are slow to create."""

    def __init__(self, task: Task, actor: Actor | None, render_config: RenderConfig) -> None:
        self.task = task
        self.actor = actor
        self.render_config = render_config
        self.envs: list[DictObservationWrapper] = []

    def _render_goals(self, env: DictObservationWrapper, seed: int) -> Observation:
        if not self.render_config.goals:
            return {}
        assert self.task.build_expert is not None
        episode = _Episode(env, seed, NO_RENDERING, {})
        expert = self.task.build_expert()
        while not episode.done:
            episode.execute_chunk(expert(episode.observations[-1])[None])
        return {
            name: env.render_observations({key: shape})[key] for name, (key, shape) in self.render_config.goals.items()
        }

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def __call__(self, seeds: Sequence[int], actor: Actor | None = None, limit: float = math.inf) -> list[Rollout]:
        actor = actor or self.actor
        assert actor is not None
        self.envs += [self.task.make_env() for _ in range(len(seeds) - len(self.envs))]
        episodes = [
            _Episode(env, seed, self.render_config, self._render_goals(env, seed))
            for env, seed in zip(self.envs, seeds, strict=False)
        ]
        actor_states = {episode: actor.create_episode_state(episode.seed) for episode in episodes}
        while active := [episode for episode in episodes if not episode.done and len(episode.actions) < limit]:
            histories = [episode.observations for episode in active]
            chunks = actor.predict_chunks(histories, [actor_states[episode] for episode in active])
            for episode, chunk in zip(active, chunks, strict=True):
                episode.execute_chunk(chunk)
        return [episode.to_rollout(self.task, getattr(actor_states[episode], "log", None)) for episode in episodes]


_worker_runner: deque[_BatchRunner] = deque(maxlen=1)


def _create_worker_runner(task: Task, actor: Actor | None, render_config: RenderConfig) -> None:
    _worker_runner.append(_BatchRunner(task, actor, render_config))


def _run_batch_in_worker(seeds: Sequence[int], **options: Any) -> list[Rollout]:
    return _worker_runner[0](seeds, **options)


class SimulatorPool(ExitStack):
    """Environments in worker processes, which persist until the context exits. `actor` is sent to each worker once."""

    def __init__(
        self, task: Task, render_config: RenderConfig, workers: int | None, actor: Actor | None = None
    ) -> None:
        super().__init__()
        if workers is not None:
            require_range("workers", workers, 1, 1024)
        self.task = task
        self.workers = workers or get_usable_core_count()
        self.pool = None
        # A broken OpenGL driver can abort its process, so the main process never renders.
        if self.workers == 1 and not render_config:
            self.runner = self.enter_context(closing(_BatchRunner(task, actor, render_config)))
        else:
            initializer = partial(_create_worker_runner, task, actor, render_config)
            variables = get_rendering_variables() if render_config else {}
            self.pool = self.enter_context(open_worker_pool(self.workers, initializer, **variables))

    def stream(self, seeds: Sequence[int], size: int, **options: Any) -> Iterator[Rollout]:
        """Yield one episode per seed, in order, computed in batches of `size`."""
        batches = (seeds[start : start + size] for start in range(0, len(seeds), size))
        if self.pool is None:
            return chain.from_iterable(self.runner(batch, **options) for batch in batches)
        run_batch = partial(_run_batch_in_worker, **options)
        return chain.from_iterable(map_in_order(self.pool, run_batch, batches, 2 * self.workers))

    def collect_rollouts(self, actor: Actor, seeds: Sequence[int], limit: float = math.inf) -> list[Rollout]:
        """Return one episode per seed, for an `actor` that changes between calls and is expensive to query.

        Batches are as large as possible while using every worker. Episodes are truncated after `limit` steps.
        """
        batch_size = min(math.ceil(len(seeds) / self.workers), MAX_BATCH_SIZE)
        return list(self.stream(seeds, batch_size, actor=actor, limit=limit))


def iterate_rollouts(
    task: Task,
    actor: Actor,
    seeds: Sequence[int],
    workers: int | None = None,
    render_config: RenderConfig = NO_RENDERING,
) -> Generator[Rollout, None, None]:
    """Yield one episode per seed, in order. `workers` defaults to the number of usable cores."""
    # An episode that keeps all of its frames takes much memory.
    batch_size = 1 if render_config and render_config.history_length is None else BATCH_SIZE
    max_workers = get_usable_core_count() if workers is None else workers
    with SimulatorPool(task, render_config, min(max_workers, math.ceil(len(seeds) / batch_size)), actor) as simulators:
        yield from simulators.stream(seeds, batch_size)
