"""Open-loop evaluation of a policy on recorded episodes, which requires no simulator."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from deftly.console import log_message
from deftly.data.dataset import Dataset
from deftly.data.exclusion import find_excluded_episodes
from deftly.data.formats import DataSource, open_dataset
from deftly.data.keys import list_default_sensors
from deftly.data.mixture import select_episodes
from deftly.data.windows import WindowIndex
from deftly.errors import InputError, require_range
from deftly.evaluation.assessment import (
    Assessor,
    compute_action_std,
    compute_hold_actions,
    gather_history,
    get_previous_actions,
)
from deftly.evaluation.results import DataEvaluation, JointError
from deftly.features.compatibility import validate_dataset_schema
from deftly.features.demonstrations import Demonstrations, read_demonstrations
from deftly.features.statistics import list_rotation_dims
from deftly.files import StrPath
from deftly.inference.loading import build_policy, load_for_data
from deftly.inference.provenance import get_data_options
from deftly.inference.source import PolicySource, open_policy
from deftly.option_types import InferenceOptions
from deftly.policies.external_configs import LeRobotPolicyConfig
from deftly.specs import Array
from deftly_runtime.guard import Guard
from deftly_runtime.policy import Policy
from deftly_runtime.rotations import unwrap_rotations

MAX_WINDOW_COUNT = 20_000
RELIANCE_WINDOW_COUNT = 256
MAX_RELIANCE_DIMS = 128
"""With more state dimensions than this, reliance is computed per key only."""
BATCH_SIZE = 1024
SENSOR_BATCH_SIZE = 64


def evaluate_on_data(
    run: StrPath,
    data: DataSource,
    *,
    episodes: int | str | None = None,
    ticks: int = 8,
    seed: int = 0,
    report: bool = True,
    compiled: bool = True,
    unfinished: bool = False,
    **options: Unpack[InferenceOptions],
) -> DataEvaluation:
    """Sample a chunk at every step of the episodes, and compare its first actions with the recorded ones.

    Training episodes are excluded, unless there are no others. The result's `held_out` tells the cases apart.

    Args:
        run: A run directory, an exported file or a LeRobot checkpoint.
        data: Whatever `open_dataset` takes.
        episodes: An integer keeps that many, from the end. A string is a range such as ``80:100``, or a mask's name.
        ticks: The number of actions of each chunk to compare; at most the policy's horizon is used.
        seed: Seeds the sampling noise and the selection of windows.
        report: Add the result to the report. Only a finished run directory has one.
        compiled: As for `load`.
        unfinished: As for `load`.
        options: `n_executed` and the sampling options, as for `load`.

    Returns:
        The mean absolute errors of the policy and of two baselines, in the data's units, each input's reliance,
        and an assessment that ends in a verdict.

    Raises:
        InputError: If an option is invalid, or the data lacks one of the policy's features.
    """
    require_range("ticks", ticks, 1, 512)
    require_range("seed", seed, 0, 2**32 - 1)
    source = open_policy(run, unfinished, options)
    dataset = open_dataset(data)
    features = source.policy.get_features()
    step_count = min(ticks, source.policy.get_spec().horizon)
    validate_dataset_schema(features, dataset)
    candidates = select_episodes(dataset, episodes if isinstance(episodes, str) else None)
    if not isinstance(episodes, str):
        candidates = sorted(set(candidates) - _find_episodes_excluded_from_training(source, dataset))
    all_demos = read_demonstrations(dataset, features.observations, features.action, candidates)
    selected, held_out = _select_held_out_episodes(source, all_demos)
    if isinstance(episodes, int):
        require_range("episodes", episodes, 1, 10**9)
        selected = selected[-episodes:]
    demos = all_demos.select(selected)

    policy, observations = load_for_data(source, demos, compiled, seed)
    rng = np.random.default_rng(seed)
    batch_size = SENSOR_BATCH_SIZE if features.sensors else BATCH_SIZE
    steps = np.sort(rng.permutation(len(demos.actions))[:MAX_WINDOW_COUNT])
    past, future = WindowIndex(demos.ends, policy.spec.n_obs, step_count).get_frame_indices(steps)
    batches = np.split(past, range(batch_size, len(past), batch_size))
    predicted = np.concatenate(
        [policy.predict_horizon(gather_history(policy, observations, batch))[:, :step_count] for batch in batches]
    )
    recorded = demos.actions[future]
    is_unpadded = future == steps[:, None] + np.arange(step_count)
    previous_actions = get_previous_actions(demos, steps)
    rotation_dims = list_rotation_dims(features)

    def compute_errors(chunks: Array) -> list[float]:
        differences = unwrap_rotations(np.broadcast_to(chunks, recorded.shape), recorded, rotation_dims) - recorded
        return np.abs(differences)[is_unpadded].mean(0, dtype=np.float64).tolist()

    def compute_second_difference(chunks: Array) -> float | None:
        differences = unwrap_rotations(chunks[:, 1:], chunks[:, :-1], rotation_dims) - chunks[:, :-1]
        second_differences = np.abs(np.diff(differences, axis=1))[is_unpadded[:, 2:]]
        return float(second_differences.mean()) if second_differences.size else None

    hold_actions = compute_hold_actions(features, demos, steps)
    errors = [compute_errors(chunks) for chunks in (predicted, hold_actions[:, None], previous_actions[:, None])]
    reliance_indices = rng.permutation(past)[: min(RELIANCE_WINDOW_COUNT, batch_size)]
    reliance_history = gather_history(policy, observations, reliance_indices)
    is_altered = _find_altered_steps(build_policy(source, lambda _: policy.engine), demos)
    fractions: list[Any] = [None] * len(features.actions) if is_altered is None else is_altered.mean(0).tolist()
    action_std = compute_action_std(all_demos).tolist()
    normalized_errors = [error / std if std else None for error, std in zip(errors[0], action_std, strict=True)]
    joint_rows = zip(features.actions, *errors, fractions, normalized_errors, strict=True)
    episode_indices = [candidates[index] for index in selected]
    assessor = Assessor(policy, observations, features, all_demos, selected, seed)
    unobserved_cameras = [] if features.has_visual_sensors else list_default_sensors(dataset)
    result = DataEvaluation(
        data=dataset.source,
        episodes=len(selected),
        episode_indices=tuple(episode_indices),
        held_out=held_out,
        ticks=step_count,
        options=source.policy.get_options(),
        error=float(np.mean(errors[0])),
        hold_still_error=float(np.mean(errors[1])),
        last_action_error=float(np.mean(errors[2])),
        joints=tuple(JointError(dim.name, dim.unit, *values) for dim, *values in joint_rows),
        smoothness={"policy": compute_second_difference(predicted), "recorded": compute_second_difference(recorded)},
        reliance=_compute_reliance(policy, demos, reliance_history, step_count, rng),
        guard_altered_fraction=None if is_altered is None else float(is_altered.any(1).mean()),
        assessment=assessor.assess(held_out, episode_indices, unobserved_cameras),
    )
    if not (report and source.run and source.run.is_finished):
        return result
    from deftly.evaluation.report import add_data_evaluation  # matplotlib is slow to import

    first_episode = demos.actions[: demos.ends[0]]
    plotted = np.flatnonzero(steps < len(first_episode))[::step_count]
    chunks = predicted[plotted]
    path = add_data_evaluation(source.run, result, first_episode, steps[plotted], chunks, assessor.render_saliency())
    return replace(result, report=path)


def _find_episodes_excluded_from_training(source: PolicySource, dataset: Dataset) -> frozenset[int]:
    """Return those of ``train --exclude``, if `dataset` is the run's own. They are faulty, and not held out."""
    training_paths = [(source.path / path).resolve() for path in source.config.data_paths]
    if not (source.run and dataset.paths and training_paths == [path.resolve() for path in dataset.paths]):
        return frozenset()
    return find_excluded_episodes(dataset, tuple(get_data_options(source.run).get("exclude", ())))


def _select_held_out_episodes(source: PolicySource, demos: Demonstrations) -> tuple[list[int], bool | None]:
    """Return the indices of the episodes to evaluate on, and the value of `DataEvaluation.held_out`."""
    training_hashes = set(source.config.episode_hashes)
    hashes = demos.compute_episode_hashes()
    unseen = [index for index, digest in enumerate(hashes) if digest not in training_hashes]
    if not unseen:
        log_message("These are all training episodes, so the errors are optimistic. Exclude some with train --holdout.")
        return list(range(len(hashes))), False
    # A run that contains a LeRobot checkpoint records only the episodes that it was fine-tuned on.
    if not training_hashes or any(isinstance(leaf, LeRobotPolicyConfig) for leaf in source.policy.list_leaves()):
        log_message(f"{source.path} does not record its training episodes, so these may be among them.")
        return unseen, None
    return unseen, True


def _find_altered_steps(policy: Policy, demos: Demonstrations) -> Array | None:
    """Return a mask ``(N, A)`` of the recorded actions that the default guard would change, given the previous one."""
    try:
        guard = Guard(policy, require_kinds=False)
    except InputError as error:
        log_message(f"This policy cannot be guarded. {error}")
        return None
    actions = demos.actions
    return guard.is_altered(actions, guard.limit(actions, get_previous_actions(demos, np.arange(len(actions)))))


def _compute_reliance(
    policy: Policy, demos: Demonstrations, history: dict[str, Array], step_count: int, rng: np.random.Generator
) -> dict[str, float]:
    """Return each input's permutation importance: the mean change in the actions, in their standard deviations."""
    noise = rng.standard_normal(policy.spec.noise_shape(len(next(iter(history.values())))))
    baseline = policy.predict_horizon(history, noise)[:, :step_count]
    action_std = compute_action_std(demos)
    is_varying = action_std > 0

    def measure_change(replacements: dict[str, Array]) -> float:
        change = np.abs(policy.predict_horizon(history | replacements, noise)[:, :step_count] - baseline)
        return float((change[..., is_varying] / action_std[is_varying]).mean()) if is_varying.any() else 0.0

    reliance = {key: measure_change({key: np.roll(values, 1, 0)}) for key, values in history.items()}
    if policy.spec.n_obs > 1:
        reliance["(earlier frames)"] = measure_change(
            {key: values[:, -1:].repeat(policy.spec.n_obs, 1) for key, values in history.items()}
        )
    for selector in demos.observations if demos.states.shape[1] <= MAX_RELIANCE_DIMS else ():
        key = selector.name
        values = history[key]
        flat = values.reshape(*values.shape[:2], -1)
        for dim in range(flat.shape[2]) if flat.shape[2] > 1 else ():
            permuted = np.where(np.arange(flat.shape[2]) == dim, np.roll(flat, 1, 0), flat)
            reliance[f"{key}[{dim}]"] = measure_change({key: permuted.reshape(values.shape)})
    return reliance
