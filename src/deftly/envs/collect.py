"""Records a scripted expert's episodes as a dataset."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from deftly.console import log_message, track_progress
from deftly.data.dataset import ACTION, Dataset
from deftly.data.formats import open_dataset
from deftly.data.writer import DatasetWriter
from deftly.envs.registry import find_tasks
from deftly.envs.render_config import RenderConfig, select_observations
from deftly.envs.rollout import MAX_EPISODES, Rollout, get_episode_seeds, iterate_rollouts
from deftly.envs.task import INSTRUCTION_INDEX, Expert, Observation, Task
from deftly.errors import require, require_range
from deftly.files import StrPath
from deftly.specs import Array

ATTEMPTS_PER_EPISODE = 10
DEFAULT_NOISE = 1.0


@dataclass(frozen=True)
class _ExpertActor:
    build_expert: Callable[[], Expert]
    noise_std: Array | None = None
    """``(A,)``: the standard deviation of the Gaussian noise that is added to each action."""

    def create_episode_state(self, seed: int) -> Expert:
        expert = self.build_expert()
        rng = np.random.default_rng([seed, 1])
        noise_std = self.noise_std
        return expert if noise_std is None else lambda observation: rng.normal(expert(observation), noise_std)

    def predict_chunks(
        self, histories: Sequence[Sequence[Observation]], episode_states: Sequence[Expert]
    ) -> list[Array]:
        return [expert(history[-1])[None] for history, expert in zip(histories, episode_states, strict=True)]


def collect(
    env: str | Task,
    out: StrPath,
    *,
    episodes: int = 100,
    obs: Sequence[str] = (),
    instructions: Sequence[str] = (),
    noisy: float = 0.0,
    noise: float = DEFAULT_NOISE,
    play: bool = False,
    seed: int = 0,
    workers: int | None = None,
) -> Dataset:
    """Record successful demonstrations of each task's scripted expert as a LeRobot v3.0 dataset.

    An episode ends at its first success, and failed attempts are discarded. Repeating the call resumes it, or changes
    nothing if the dataset is complete.

    Args:
        env: A task or a suite.
        out: The output directory.
        episodes: The number of episodes per task.
        obs: The observations to record, such as ``agent_pos``, ``corner:480x640`` or ``points``.
            Default: the state, and an SO-101's cameras.
        instructions: Language instructions that the episodes cycle through. Default: the task's instructions.
        noisy: The fraction of episodes, the last ones, with noise on the expert's actions. Their failures are kept.
        noise: The standard deviation of that noise, in units of half the action range.
        play: Record OGBench's play data, with the rewards of its single tasks, instead of demonstrations.
        seed: Determines the initial states and the noise.
        workers: The number of simulator processes. Default: the number of usable cores.

    Returns:
        The dataset in `out`.

    Raises:
        InputError: If an argument is invalid, a task has no expert, the expert succeeds in fewer than one attempt in
            ten, or `out` contains a different dataset.
    """
    require_range("episodes", episodes, 1, MAX_EPISODES)
    require_range("noisy", noisy, 0, 1)
    require_range("noise", noise, 0, 100)
    require(noisy or noise == DEFAULT_NOISE, "--noise requires --noisy, the fraction of episodes with action noise.")
    obs = [obs] if isinstance(obs, str) else list(obs)
    instructions = [instructions] if isinstance(instructions, str) else list(instructions)
    tasks = find_tasks(env)
    for task in tasks:
        require(task.play_task or not play, f"{task.name} does not support --play. OGBench's tasks do.")
        require(
            play or (task.demonstration_task or task).build_expert,
            f"{task.name} has no scripted expert to record. "
            + ("Record its play data with --play." if task.play_task else "SO-101, Meta-World and OGBench do."),
        )
    require(len(tasks) == 1 or not instructions, "--instructions requires a single task, not a suite.")
    selectors, render_config = select_observations(tasks[0], obs)
    selectors = [selector for selector in selectors if not (play and selector.key == "goal")]
    require(selectors, "Play data has no observation 'goal'. Omit --obs.")
    origin = {"env": ",".join(task.name for task in tasks), "episodes": episodes, "seed": seed}
    origin |= {name: value for name, value in {"obs": obs, "instructions": instructions}.items() if value}
    origin |= ({"noisy": noisy, "noise": noise} if noisy else {}) | ({"play": True} if play else {})
    origin |= {"has_goals": True} if tasks[0].evaluation_instructions and not instructions else {}
    clean_count = episodes - round(noisy * episodes)
    with (
        DatasetWriter(out, tasks[0].rate, actions=tasks[0].actions, origin=origin) as writer,
        track_progress("Collecting", episodes * len(tasks), writer.episodes) as update_progress,
    ):
        for task in tasks[writer.episodes // episodes :]:
            task_instructions = instructions or task.instructions or [task.name]
            start_index = writer.episodes % episodes
            recorded_task = (task.play_task if play else task.demonstration_task) or task
            compute_rewards = recorded_task.build_reward_function and recorded_task.build_reward_function()
            seeds = get_episode_seeds("collect", seed, ATTEMPTS_PER_EPISODE * episodes)
            iterate_attempts = partial(_iterate_attempts, recorded_task, render_config, workers)
            rollouts = chain(
                iterate_attempts(seeds[start_index:clean_count])
                if play
                else _iterate_successes(recorded_task, render_config, seed, start_index, clean_count, workers),
                iterate_attempts(seeds[::-1][max(start_index - clean_count, 0) : episodes - clean_count], noise),
            )
            for episode_index, rollout in enumerate(rollouts, start_index):
                observations = rollout.observations
                if task.demonstration_task and not play:
                    states = observations["state"]
                    observations = observations | {"goal": np.broadcast_to(states[-1], states.shape)}
                columns = {
                    selector.name: selector.select_values(observations[selector.key][:-1]) for selector in selectors
                }
                outcomes = compute_rewards(observations) if compute_rewards else _get_outcomes(rollout, bool(noisy))
                instruction = task_instructions[episode_index % len(task_instructions)]
                if task.evaluation_instructions and not instructions:
                    instruction = task.instructions[observations[INSTRUCTION_INDEX][0, 0]]
                writer.add_episode(columns | {ACTION: rollout.actions} | outcomes, instruction)
                update_progress(writer.episodes)
    return open_dataset(out)


def _get_outcomes(rollout: Rollout, include_flags: bool) -> dict[str, Array]:
    """Return the reward column ``(T,)``, and with `include_flags` the termination and success columns."""
    is_last = np.arange(len(rollout.actions)) == len(rollout.actions) - 1
    flags = {"next.terminated": is_last & rollout.terminated, "next.success": is_last & bool(rollout.success)}
    return {"next.reward": rollout.rewards.astype(np.float32)} | (flags if include_flags else {})


def _iterate_attempts(
    task: Task, render_config: RenderConfig, workers: int | None, seeds: Sequence[int], noise: float = 0.0
) -> Iterator[Rollout]:
    """Yield one expert episode per seed, successful or not."""
    assert task.build_expert is not None
    if seeds:
        with task.make_env() as env:
            noise_std = noise * (env.action_space.high - env.action_space.low) / 2
        actor = _ExpertActor(task.build_expert, noise_std if noise else None)
        yield from iterate_rollouts(task, actor, seeds, workers, render_config)


def _iterate_successes(
    task: Task, render_config: RenderConfig, seed: int, start_index: int, count: int, workers: int | None
) -> Iterator[Rollout]:
    """Yield the successful expert episodes ``[start_index:count]``. Only these are rendered, in a second pass."""
    assert task.build_expert is not None
    if start_index >= count:
        return
    actor = _ExpertActor(task.build_expert)
    seeds = get_episode_seeds("collect", seed, ATTEMPTS_PER_EPISODE * count)
    success_seeds: list[int] = []
    with closing(iterate_rollouts(task, actor, seeds, workers)) as attempts:
        for rollout in islice((attempt for attempt in attempts if attempt.success is not False), count):
            success_seeds.append(rollout.seed)
            if len(success_seeds) > start_index and not render_config:
                yield rollout
    require(len(success_seeds) == count, f"The expert succeeded in only {len(success_seeds)} of {len(seeds)} attempts.")
    if (attempt_count := seeds.index(success_seeds[-1]) + 1) > count:
        log_message(f"The expert failed {attempt_count - count} of {attempt_count} attempts, which are discarded.")
    if render_config:
        yield from iterate_rollouts(task, actor, success_seeds[start_index:], workers, render_config)
