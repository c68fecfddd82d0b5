"""Closed-loop evaluation of a policy in a simulator."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from deftly.console import track_progress
from deftly.envs.registry import find_task, find_tasks, shift_task
from deftly.envs.rollout import MAX_EPISODES, Rollout, get_episode_seeds, iterate_rollouts
from deftly.envs.task import Task
from deftly.errors import require, require_range
from deftly.evaluation.actor import build_actor
from deftly.evaluation.results import Evaluation, SuiteEvaluation
from deftly.evaluation.statistics import SmoothnessMeter, compute_mean_interval, measure_chunk_latency
from deftly.features.demonstrations import compute_state_hash, concatenate_features
from deftly.files import StrPath
from deftly.inference.loading import load_unguarded
from deftly.inference.source import open_policy
from deftly.option_types import EvaluateOptions
from deftly_runtime.trials import wilson_interval

EXAMPLES_PER_OUTCOME = 2
"""How many successful episodes the report shows, and how many failed ones."""


def evaluate(
    run: StrPath,
    env: str | Task,
    *,
    episodes: int = 100,
    seed: int = 0,
    instruction: str | None = None,
    shift: str | Sequence[str] = (),
    workers: int | None = None,
    report: bool = True,
    compiled: bool = True,
    unfinished: bool = False,
    **options: Unpack[EvaluateOptions],
) -> Evaluation:
    """Run a policy in a simulator, without the guard.

    Args:
        run: A run directory, an exported file or a LeRobot checkpoint.
        env: A `Task`, a registered family as ``FAMILY[(OPTION=VALUE, ...)][/NAME]``, or a Gymnasium id.
        episodes: The number of episodes.
        seed: Determines the initial states and the sampling noise, and thus the result.
        instruction: For a language-conditioned policy. Default: the task's own.
        shift: Changes to the scene, applied together: ``camera``, ``lighting``, ``background`` or ``distractors``.
            With the suffix ``:tuning``, a shift draws from a separate set of appearances, for choosing options.
        workers: The number of processes. Default: one per core.
        report: Add the result, with videos, to the report. Only a finished run directory has one.
        compiled: As for `load`.
        unfinished: As for `load`.
        options: `device`, `precision`, `n_executed` and the sampling options, as for `load`.

    Returns:
        The success rate and the score with their confidence intervals, the latency and the smoothness.

    Raises:
        InputError: If `env` or an option is invalid, or the policy's observations, actions or rate differ from `env`'s.
    """
    require_range("episodes", episodes, 1, MAX_EPISODES)
    shifts = (shift,) if isinstance(shift, str) else tuple(shift)
    task = shift_task(find_task(env), shifts)
    device = options.pop("device", "cpu")
    precision = options.pop("precision", "float32")
    source = open_policy(run, unfinished, options)
    require(
        precision == "float32" or not source.path.is_file(),
        f"The precision of {source.path} was fixed when it was exported. Export it again to change that.",
    )
    features = source.policy.get_features()
    policy = load_unguarded(source, compiled, device, precision)
    actor = build_actor(policy, features, task, instruction)
    adapter = actor.adapter

    training_hashes = set(source.config.initial_state_hashes)
    smoothness = SmoothnessMeter(policy.spec.n_executed)
    outcomes = []
    scores = []
    step_count = 0
    seen_count = 0
    examples: dict[bool | None, list[Rollout]] = defaultdict(list)
    seeds = get_episode_seeds("evaluate", seed, episodes)
    with track_progress("Evaluating", episodes) as update_progress:
        for rollout in iterate_rollouts(task, actor, seeds, workers, adapter.render_config):
            vectors = adapter.select_vectors(rollout.observations)
            if vectors and compute_state_hash(concatenate_features(vectors.values())[0]) in training_hashes:
                seen_count += 1
            step_count += len(rollout.actions)
            outcomes.append(rollout.success)
            scores.append(rollout.score)
            smoothness.add_episode(rollout.actions)
            if len(examples[rollout.success]) < EXAMPLES_PER_OUTCOME:
                examples[rollout.success].append(rollout)
            update_progress(len(scores))

    # Rollouts do not keep rendered frames. The latency does not depend on their content, so random ones are used.
    rng = np.random.default_rng(0)
    placeholders = {sensor.name: sensor.modality.example(sensor.shape, rng) for sensor in features.sensors}
    placeholders |= {name: table[0] for name, table in adapter.instruction_embeddings.items()}
    latency_inputs = [
        {key: values[step] for key, values in vectors.items()} | placeholders for step in range(len(rollout.actions))
    ]
    # If the robot always starts at its home pose, only the sensors distinguish the initial states.
    hashes_identify_states = training_hashes and (
        not features.sensors or 2 * len(training_hashes) > len(source.config.initial_state_hashes)
    )
    default_instruction = None if task.evaluation_instructions else next(iter(task.instructions), None)
    successes = None if set(outcomes) == {None} else outcomes.count(True)
    result = Evaluation(
        env=task.name,
        episodes=episodes,
        seed=seed,
        options=source.policy.get_options(),
        successes=successes,
        success_rate=None if successes is None else successes / episodes,
        success_interval=None if successes is None else wilson_interval(successes, episodes),
        score=float(np.mean(scores)),
        score_interval=compute_mean_interval(scores),
        mean_length=step_count / episodes,
        starts_seen_in_training=seen_count if hashes_identify_states else None,
        latency_ms=measure_chunk_latency(policy, latency_inputs),
        smoothness=smoothness.compute_means(),
        instruction=(instruction or default_instruction) if adapter.instruction_embeddings else None,
        shifts=shifts,
    )
    if not (report and source.run and source.run.is_finished):
        return result
    from deftly.evaluation.report import add_evaluation  # matplotlib is slow to import

    rollouts = [*examples[True], *examples[False], *examples[None]]
    return replace(result, report=add_evaluation(source.run, result, task, rollouts))


def evaluate_suite(run: StrPath, env: str, **arguments: Any) -> SuiteEvaluation:
    """Evaluate one policy on several tasks.

    Args:
        run: As for `evaluate`.
        env: A suite, or a comma-separated list of tasks and suites.
        arguments: The keywords of `evaluate`. `episodes` is per task.

    Returns:
        Each task's result, and the pooled success rate.

    Raises:
        InputError: As `evaluate` does.
    """
    return SuiteEvaluation.from_results([evaluate(run, task, **arguments) for task in find_tasks(env)])
