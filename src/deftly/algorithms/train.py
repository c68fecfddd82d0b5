"""Trains a new policy on a dataset, with any registered algorithm."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from deftly.algorithms.components import AlgorithmConfig
from deftly.algorithms.config import TrainConfig
from deftly.algorithms.defaults import resolve_defaults
from deftly.algorithms.hierarchical.resolution import resolve_high_level
from deftly.algorithms.offline_rl.rewards import find_outcomes
from deftly.algorithms.run_writer import RunWriter
from deftly.algorithms.training_plan import (
    TrainingPlan,
    list_initial_state_hashes,
    plan_training,
    prefer_clean_prediction,
)
from deftly.console import log_message
from deftly.data.dataset import Dataset
from deftly.devices import is_main_process
from deftly.features.demonstrations import split_episodes
from deftly.features.statistics import compute_dataset_statistics
from deftly.files import write_bytes
from deftly.inference.provenance import validate_v1_metadata
from deftly.policies.config import PolicyConfig, ResolvedPolicyConfig
from deftly.policies.wrapper_configs import HierarchicalConfig
from deftly.runs.directory import RunDirectory

if TYPE_CHECKING:
    from deftly.features.windows import DemonstrationWindows
    from deftly.training.interfaces import Algorithm

FRAMES_PER_RL_STEP = 80
"""Of the data, for each default step of offline reinforcement learning."""


@dataclass(frozen=True)
class TrainingJob:
    """A plan, with the algorithm that it selects."""

    plan: TrainingPlan
    policy: PolicyConfig
    algorithm: AlgorithmConfig
    build_dataset: Callable[[Any], "DemonstrationWindows"]
    """Takes the stored `policy`."""
    notes: tuple[str, ...] = ()
    extra_inputs: dict[str, Any] = field(default_factory=dict)
    """The identity of what it reads besides the demonstrations."""

    def resolve_config(self, data_paths: tuple[str, ...] = ()) -> ResolvedPolicyConfig:
        selected = self.plan.selected
        notes = (*self.plan.notes, *self.notes)
        hashes = (list_initial_state_hashes(selected), tuple(selected.compute_episode_hashes()))
        return ResolvedPolicyConfig(self.policy, notes, *hashes, data_paths)

    def initialize_algorithm(self, policy: PolicyConfig) -> tuple["Algorithm", "DemonstrationWindows"]:
        """Return the algorithm with seeded initial weights and fitted statistics, and its dataset."""
        from deftly.models.initialization import seed_initialization

        dataset = self.build_dataset(policy)
        with seed_initialization(self.plan.config.training.seed):
            algorithm = self.algorithm.build_algorithm(policy.build_module())
            algorithm.fit_statistics(dataset)
        return algorithm, dataset


def create_training_job(data: Dataset, config: TrainConfig, run: RunDirectory | None = None) -> TrainingJob:
    if config.high_level.hierarchy:
        return _create_hierarchical_job(plan_training(data, config, run), run)
    algorithm = config.offline_rl.create_algorithm()
    if algorithm.uses_rewards:
        return _create_offline_rl_job(data, resolve_defaults(data, config, run), algorithm, run)
    plan = plan_training(data, config, run)

    def build_dataset(policy: PolicyConfig) -> "DemonstrationWindows":
        from deftly.features.windows import ImitationWindows

        split = plan.config.split
        return ImitationWindows(
            plan.demos, policy.get_features(), plan.policy.horizons, bool(split.trim_idle), None, split.data_weights
        )

    return TrainingJob(plan, algorithm.configure_policy(plan.policy), algorithm, build_dataset)


def _create_offline_rl_job(
    data: Dataset, config: TrainConfig, algorithm: AlgorithmConfig, run: RunDirectory | None
) -> TrainingJob:
    episodes = data.select(split_episodes(data, config.split)[0])
    outcomes = find_outcomes(episodes, config.offline_rl, config.horizons.resolve_horizons().n_executed)
    step_count = min(max(round(episodes.frames // FRAMES_PER_RL_STEP, -3), 3000), 30_000)
    plan = plan_training(data, replace(config, training=config.training.with_defaults(step_count, 256)), run)
    base = plan.policy
    if algorithm.predicts_states:  # a plan has more values than the network is wide
        base = replace(base, diffusion=prefer_clean_prediction(base.diffusion))

    def build_dataset(policy: PolicyConfig) -> "DemonstrationWindows":
        from deftly.algorithms.offline_rl.transitions import TransitionDataset

        return TransitionDataset(plan.demos, policy.list_leaves()[0], outcomes, algorithm.predicts_states)

    inputs = {"rewards": {"digest": outcomes.compute_digest()}}
    return TrainingJob(plan, algorithm.configure_policy(base), algorithm, build_dataset, (outcomes.note,), inputs)


class _HierarchicalAlgorithmConfig(AlgorithmConfig):
    def build_algorithm(self, policy: Any) -> "Algorithm":
        from deftly.algorithms.hierarchical.imitation import HierarchicalImitation

        return HierarchicalImitation(policy)


def _create_hierarchical_job(plan: TrainingPlan, run: RunDirectory | None) -> TrainingJob:
    subgoals = resolve_high_level(plan, run)
    # The recipes were tuned with this prediction, and a proposal may have more values than the network is wide.
    base = replace(plan.policy, diffusion=prefer_clean_prediction(plan.policy.diffusion))

    def build_dataset(policy: HierarchicalConfig) -> "DemonstrationWindows":
        from deftly.algorithms.hierarchical.datasets import DATASET_CLASSES

        return DATASET_CLASSES[policy.high_level.kind](plan.demos, policy, subgoals.labels)

    inputs = {"videos": subgoals.video_fingerprints} if subgoals.video_fingerprints else {}
    policy = HierarchicalConfig(base, subgoals.spec)
    return TrainingJob(plan, policy, _HierarchicalAlgorithmConfig(), build_dataset, (subgoals.note,), inputs)


def train_policy(data: Dataset, config: TrainConfig, writer: RunWriter) -> None:
    """Start, resume or complete the run. If it is complete, nothing is written."""
    run = writer.run
    job = create_training_job(data, config, run)
    plan = job.plan

    def write_weights(model: ResolvedPolicyConfig) -> None:
        algorithm, dataset = job.initialize_algorithm(model.policy)
        if is_main_process() and dataset.features.has_visual_sensors:
            _write_preview(algorithm, dataset, run)
        writer.fit_algorithm(algorithm, dataset, plan.config.training)

    manifest_config = plan.get_manifest_config() | job.extra_inputs
    if is_main_process():
        validate_v1_metadata(run, manifest_config, plan.policy.features)
    writer.complete_run(
        manifest_config,
        job.resolve_config(tuple(map(run.format_path, data.paths))),
        write_weights,
        lambda model: compute_dataset_statistics(plan.selected, model.policy.get_features()),
        demos=plan.selected,
        notes=[*plan.notes, *plan.warnings, *job.notes],
        extra_options={"videos": config.high_level.videos},
    )
    if config.high_level.hierarchy == "tracks" and is_main_process() and not run.plans.exists():
        from deftly.algorithms.hierarchical.visualization import write_track_plot

        write_track_plot(run, data)


def _write_preview(algorithm: "Algorithm", dataset: "DemonstrationWindows", run: RunDirectory) -> None:
    import torch

    from deftly.models.encoders.preview import PREVIEW_COUNT, render_preview
    from deftly.policies.diffusion import DiffusionPolicy
    from deftly.reports.plots import plot_inputs

    policy = next(module for module in algorithm.policy.modules() if isinstance(module, DiffusionPolicy))
    inputs = policy.prepare_inputs(dataset.sample_batch(PREVIEW_COUNT, torch.Generator().manual_seed(1)))
    write_bytes(
        run.preview, plot_inputs(render_preview(policy.observation_encoder, inputs.frames, inputs.states[:, -1:]))
    )
    log_message(f"{run.preview} shows what the network sees.")
