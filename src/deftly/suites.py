"""Collects, trains and evaluates on each task of a suite."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from deftly.api import train
from deftly.envs.collect import collect
from deftly.envs.registry import find_tasks
from deftly.evaluation.results import SuiteEvaluation
from deftly.evaluation.simulated import evaluate, evaluate_suite
from deftly.files import StrPath
from deftly.option_types import SuiteOptions
from deftly.recipes.catalog import find_recipe
from deftly.transforms.sensor_spec import TASK


def suite(
    env: str,
    out: StrPath,
    *,
    recipe: str | None = None,
    record: Sequence[str] = (),
    demonstrations: int = 50,
    episodes: int = 50,
    seed: int = 0,
    **options: Unpack[SuiteOptions],
) -> SuiteEvaluation:
    """Collect demonstrations, train and evaluate, for each task. Repeating the call resumes it.

    Args:
        env: A suite, or a comma-separated list of tasks.
        out: Receives ``TASK/data`` and ``TASK/run``. A recipe that observes the instruction trains one policy for all
            tasks, in ``all``.
        recipe: As for `train`.
        record: The observations to collect, as `obs` of `collect`. Default: those that the policy observes.
        demonstrations: The number of episodes to collect, per task.
        episodes: The number of episodes to evaluate on, per task.
        seed: Seeds the demonstrations, the training and the evaluation.
        options: As for `train`.

    Returns:
        Each task's evaluation, and the pooled success rate.

    Raises:
        InputError: If a task has no scripted expert, or an option is invalid.
    """
    observation_keys = options.get("obs") or find_recipe(recipe).features.obs
    observation_keys = [observation_keys] if isinstance(observation_keys, str) else observation_keys
    record = record or [key for key in observation_keys if key != TASK]

    def collect_and_train(tasks: str, name: str) -> Path:
        directory = Path(out) / name
        data = collect(tasks, directory / "data", episodes=demonstrations, obs=record, seed=seed)
        train(data, directory / "run", recipe=recipe, seed=seed, **options)
        return directory / "run"

    if TASK in observation_keys:
        return evaluate_suite(collect_and_train(env, "all"), env, episodes=episodes, seed=seed)
    runs = ((collect_and_train(task.name, task.name.replace("/", "-")), task) for task in find_tasks(env))
    return SuiteEvaluation.from_results([evaluate(run, task, episodes=episodes, seed=seed) for run, task in runs])
