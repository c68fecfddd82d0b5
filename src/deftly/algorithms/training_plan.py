"""Resolves the options of `deftly train` against a dataset. It reports every mistake before torch is imported."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from deftly.algorithms.config import TrainConfig
from deftly.algorithms.defaults import fill_options, read_v1_options, resolve_defaults
from deftly.data import validation as checks
from deftly.data.dataset import ACTION, Dataset
from deftly.data.keys import INTERVENTION_KEY, describe_omitted_features
from deftly.data.mixture import select_episodes
from deftly.data.problems import summarize_problems
from deftly.diffusion.config import DiffusionConfig, ModelConfig
from deftly.errors import require
from deftly.features.auto_frame import infer_planar_frame
from deftly.features.demonstrations import (
    MAX_MEMORY_VALUES,
    Demonstrations,
    compute_state_hash,
    select_demonstrations,
    select_features,
    split_episodes,
)
from deftly.features.imitation import select_imitated_frames
from deftly.features.resolution import resolve_features
from deftly.features.sensors import connect_instruction, resolve_sensors
from deftly.inference.provenance import compute_data_identity
from deftly.models.backbones.config import NetworkSpec
from deftly.options import flatten_options
from deftly.policies.config import DiffusionPolicyConfig
from deftly.registry import create_component, format_component
from deftly.runs.directory import RunDirectory
from deftly.specs import ActionDim
from deftly.training.config import TrainingConfig


@dataclass(frozen=True)
class TrainingPlan:
    config: TrainConfig
    """With the defaults filled in."""
    policy: DiffusionPolicyConfig
    selected: Demonstrations
    """The training episodes as recorded."""
    demos: Demonstrations
    """Those with their symmetric copies, and any relabeled actions."""
    notes: list[str]
    warnings: list[str]

    def get_manifest_config(self) -> dict[str, Any]:
        options = flatten_options(self.config)
        del options["videos"]  # a run is identified by their content, not by their paths
        identity = compute_data_identity(self.selected, self.policy.features.sensors)
        return {"command": "train", "options": options, "data": identity}


def list_initial_state_hashes(demos: Demonstrations) -> tuple[str, ...]:
    return tuple(map(compute_state_hash, demos.get_states(demos.starts)))


def plan_training(data: Dataset, config: TrainConfig, run: RunDirectory | None = None) -> TrainingPlan:
    has_default_observations = not config.features.obs
    config = resolve_defaults(data, config, run)
    horizons = config.horizons.resolve_horizons()
    episodes, held_out = split_episodes(data, config.split)
    if weights := config.split.data_weights:
        part_count = len(set(data.part_indices))
        require(
            len(weights) == part_count,
            f"--data-weights has {len(weights)} values for {part_count or 1} datasets. Give one for each of several.",
        )
        unused = set(range(part_count)).difference(data.part_indices[episode] for episode in episodes)
        require(
            not unused,
            f"--data-weights weighs dataset {min(unused, default=0) + 1}, of which no episode is trained on.",
        )
    all_episodes = sorted([*episodes, *held_out])
    selected = select_demonstrations(data, config, episodes)
    if held_out and selected.sample is selected:  # for eval --data; of large data, that would decode every file again
        select_demonstrations(data, config, held_out)
    require(
        np.ptp(selected.sample.actions, axis=0).any(),
        f"{selected.action.key!r} never changes, so there is nothing to learn.",
    )
    sensor_selectors = select_features(data, config)[1]
    sensors = resolve_sensors(selected.source, sensor_selectors, config.sensors)
    if not config.diffusion.condition_dropout:  # which must be able to remove the instruction
        sensors = connect_instruction(sensors)
    config = replace(config, training=config.training.with_defaults(*TrainingConfig().get_steps_and_batch_size()))
    features, demos, notes = resolve_features(data, selected, config, sensors)
    # Critics, planners and high levels take the pooled features.
    is_plain = not (config.high_level.hierarchy or config.offline_rl.create_algorithm().uses_rewards)
    require(
        is_plain or demos.value_count <= MAX_MEMORY_VALUES,
        f"The training data has {demos.value_count:,} values. With rewards or --hierarchy, the limit is "
        f"{MAX_MEMORY_VALUES:,}. Select fewer with --episodes.",
    )
    if (
        is_plain
        and not read_v1_options(run)
        and (geometry := infer_planar_frame(features, selected.sample, config.features))
    ):
        config = fill_options(config, geometry)
        features, demos, notes = resolve_features(data, selected, config, sensors)
        notes.append(f"{geometry['frame']} is a planar pose, so actions are in its frame (--frame none turns it off).")
    holdout_note = f" {len(held_out)} more are held out for eval --data (--holdout 0 trains on all)." * bool(held_out)
    notes.insert(0, f"Training on {len(episodes)} episodes, {len(selected.actions)} frames.{holdout_note}")
    if excluded := sorted(set(select_episodes(data, config.split.episodes)).difference(all_episodes)):
        listed = ", ".join(map(str, excluded[:20])) + ", ..." * (len(excluded) > 20)
        notes.append(f"Excluded {len(excluded)} episodes: {listed}.")
    if has_default_observations:
        notes += describe_omitted_features(data.select(all_episodes))
    network = config.network.resolve_network()
    if not config.offline_rl.create_algorithm().uses_rewards:  # a critic also learns from a policy's own actions
        imitated = select_imitated_frames(demos, features, horizons.n_executed, bool(config.split.trim_idle))
        require(
            is_plain or len(imitated.indices) == len(demos.actions),
            f"--hierarchy needs whole demonstrations, but {INTERVENTION_KEY!r} marks frames that a policy drove.",
        )
        notes += imitated.notes
    attends_to_tokens = getattr(create_component("backbone", network.backbone), "attends_to_tokens", False)
    policy = DiffusionPolicyConfig(
        features,
        horizons,
        network,
        resolve_diffusion(config.diffusion, network, horizons.horizon * features.generated_dim),
        replace(config.sampling, sampler=config.sampling.sampler or ("euler" if features.uses_so3 else None)),
        config.resolve_transforms(),
        attends_to_tokens=attends_to_tokens and is_plain and features.has_visual_sensors,
        algorithm=None if config.offline_rl.algorithm == "bc" else config.offline_rl.algorithm,
    )
    warnings = _list_warnings(data, selected, episodes, features.actions)
    return TrainingPlan(config, policy, selected, relabel_actions(demos, policy), notes, warnings)


def relabel_actions(demos: Demonstrations, policy: DiffusionPolicyConfig) -> Demonstrations:
    """Apply the transforms of `policy` that change the targets of whole episodes."""
    for specifier in policy.transforms:
        transform = create_component("transform", specifier)
        if hasattr(transform, "relabel_actions"):
            actions = transform.relabel_actions(demos.actions, demos.ends, policy.features)
            demos = replace(demos, features=demos.features | {ACTION: actions})
    return demos


def resolve_diffusion(config: DiffusionConfig, network: NetworkSpec, sample_size: int) -> ModelConfig:
    """To predict a velocity, a network must pass all the noise through. An MLP narrower than the sample cannot."""
    model = ModelConfig(**asdict(config))
    if config.loss is not None:
        import deftly.diffusion.losses  # noqa: F401  (registers the built-in losses)

        model = replace(model, loss=format_component(create_component("loss", config.loss)))
    return prefer_clean_prediction(model) if network.backbone == "mlp" and sample_size > network.width // 2 else model


def prefer_clean_prediction(model: ModelConfig) -> ModelConfig:
    """Predict the clean sample, if the process allows it and the user has not chosen a prediction."""
    is_allowed = not model.prediction and "clean" in model.process_spec.predictions
    return replace(model, prediction="clean") if is_allowed else model


def _list_warnings(data: Dataset, demos: Demonstrations, episodes: list[int], dims: Sequence[ActionDim]) -> list[str]:
    """Return the problems of the features in use that training survives, but that may make the policy worse."""
    if demos.sample is not demos:  # of a large dataset, only the first episodes are checked
        count = max(int(np.searchsorted(demos.ends, len(demos.sample.actions))), 1)
        demos = demos.select(range(count))
        episodes = episodes[:count]
    observed = {selector.name: demos.features[selector.name] for selector in demos.observations}
    used_keys = {
        None,
        *(data.aliases.get(selector.key, selector.key) for selector in (*demos.observations, demos.action)),
    }
    motion_problems = [
        replace(problem, episode=episodes[problem.episode or 0])
        for problem in checks.find_motion_problems(data.select(episodes), observed, demos.actions, dims)
    ]
    rows = summarize_problems(
        [*(problem for problem in data.problems if problem.key in used_keys), *motion_problems], 1
    )
    return [f"Warning, {kind}: {text}" for kind, text in rows] + ["deftly inspect lists every problem."] * bool(rows)
