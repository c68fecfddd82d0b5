"""Compares samplers and step counts for one run, on the same initial states."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from deftly.console import log_message
from deftly.envs.registry import find_task
from deftly.envs.task import Task
from deftly.errors import InputError, require
from deftly.evaluation.results import Comparison, Evaluation
from deftly.evaluation.simulated import evaluate
from deftly.evaluation.statistics import Z95
from deftly.files import StrPath
from deftly.inference.loading import configure
from deftly.inference.source import open_policy
from deftly.policies.config import DiffusionPolicyConfig, PolicyConfig

STEP_COUNTS = (1, 2, 4, 8)
COMPARED_OPTIONS = ("sampler", "sampling_steps", "grid", "eta")
LATENCY_TIE_RATIO = 1.15


def compare(
    run: StrPath,
    env: str | Task,
    *,
    samplers: Sequence[str] = (),
    sampling_steps: Sequence[int] = (),
    grids: Sequence[str] = (),
    episodes: int = 200,
    seed: int = 1,
    workers: int | None = None,
    apply: bool = False,
) -> Comparison:
    """Evaluate the run's stored sampler settings and every combination of the arguments, and recommend one.

    Args:
        run: A run directory.
        env: As for `evaluate`.
        samplers: Default: every distinct sampler that is valid for the run.
        sampling_steps: Default: 1, 2, 4 and 8.
        grids: Default: the run's grid.
        episodes: The number of episodes per setting.
        seed: Its default differs from `evaluate`'s, so that `evaluate` confirms the choice on other initial states.
        workers: As for `evaluate`.
        apply: Store the recommended settings in the run, as `configure` does.

    Returns:
        Each setting's evaluation, and the recommendation. They are also added to the run's report.

    Raises:
        InputError: If a setting is invalid, or `run` is or contains an exported file or a LeRobot checkpoint.
    """
    source = open_policy(run)
    task = find_task(env)
    directory = source.run
    is_native = all(isinstance(leaf, DiffusionPolicyConfig) for leaf in source.policy.list_leaves())
    require(directory and is_native, f"{run} is or contains an exported file or a LeRobot checkpoint. Use eval on it.")
    assert directory is not None
    variants = _list_variants(source.policy, samplers, sampling_steps, grids)
    results = []
    for variant_number, options in enumerate(variants, start=1):
        log_message(
            f"[{variant_number}/{len(variants)}] " + "{sampler}, {sampling_steps} steps, {grid} grid".format(**options)
        )
        results.append(evaluate(run, task, episodes=episodes, seed=seed, workers=workers, report=False, **options))
    recommended_index = select_recommended_index(results)
    recommendation = variants[recommended_index]
    flags = [part for name, value in recommendation.items() for part in (f"--{name.replace('_', '-')}", str(value))]
    command = shlex.join(["deftly", "configure", str(directory.path), *flags])
    if apply:
        configure(run, **recommendation)
    comparison = Comparison(tuple(results), recommended_index, recommendation, command, applied=apply)
    from deftly.evaluation.report import add_comparison  # matplotlib is slow to import

    return replace(comparison, report=add_comparison(directory, comparison))


def _list_variants(
    policy: PolicyConfig, samplers: Sequence[str], step_counts: Sequence[int], grids: Sequence[str]
) -> list[dict[str, Any]]:
    process = policy.list_leaves()[0].diffusion.process_spec
    stored = {name: policy.get_options()[name] for name in COMPARED_OPTIONS}
    # Every sampler equals euler at one step, and ddim equals it at any step count.
    euler = stored["sampler"] if stored["sampler"] == "ddim" else "euler"
    variants = [stored]
    for sampler in samplers or [name for name in process.samplers if name == euler or name not in ("euler", "ddim")]:
        default_counts = (1,) if process.has_fixed_steps else STEP_COUNTS[sampler not in (euler, "consistency") :]
        for step_count, grid in product(step_counts or default_counts, grids or [stored["grid"]]):
            variant = dict(zip(COMPARED_OPTIONS, (sampler, step_count, grid, 0.0), strict=True))
            try:
                policy.with_options(variant)  # validates the variant before any evaluation runs
            except InputError:
                if samplers or sampler in (euler, stored["sampler"]):
                    raise
                continue  # a wrapper may exclude some of the process's samplers
            variants += [variant] * (variant not in variants)
    return variants


def select_recommended_index(results: Sequence[Evaluation]) -> int:
    """Return the index of the fastest result within one standard error of the best. Near ties go to the better."""
    best = max(results, key=lambda result: result.primary_metric[0])
    best_value, (low, high) = best.primary_metric
    threshold = best_value - (high - low) / (2 * Z95)
    candidates = [index for index, result in enumerate(results) if result.primary_metric[0] >= threshold]
    min_latency = min(results[index].latency_ms["p50"] for index in candidates)
    fastest = [index for index in candidates if results[index].latency_ms["p50"] <= LATENCY_TIE_RATIO * min_latency]
    return max(fastest, key=lambda index: results[index].primary_metric[0])
