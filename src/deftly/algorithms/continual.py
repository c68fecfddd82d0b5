"""Fine-tunes any trainable policy on new demonstrations or corrections."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from deftly.algorithms.config import AdaptationConfig, ContinualConfig
from deftly.algorithms.run_writer import RunWriter
from deftly.algorithms.training_plan import list_initial_state_hashes, relabel_actions
from deftly.data.action_kinds import list_rate_dims
from deftly.data.dataset import Dataset
from deftly.data.formats import open_dataset
from deftly.data.keys import INTERVENTION_KEY
from deftly.data.selectors import Selector
from deftly.errors import require
from deftly.features.auto_rotations import find_undeclared_wraparounds
from deftly.features.compatibility import validate_dataset_schema
from deftly.features.config import SensorConfig
from deftly.features.demonstrations import Demonstrations, read_demonstrations
from deftly.features.imitation import select_imitated_frames
from deftly.features.sensors import resolve_sensors
from deftly.features.statistics import compute_dataset_statistics, list_instructions, merge_statistics
from deftly.files import require_outside
from deftly.inference.provenance import compute_data_identity, describe_source, get_data_options
from deftly.inference.source import PolicySource, build_instructions
from deftly.options import flatten_options
from deftly.policies.config import DiffusionPolicyConfig, PolicyConfig, ResolvedPolicyConfig
from deftly.policies.ensemble_configs import TaskRouterConfig
from deftly.policies.external_configs import ExportedPolicyConfig, LeRobotPolicyConfig
from deftly.runs.manifest import DATA_OPTIONS
from deftly.transforms.feature_spec import FeatureSpec
from deftly.transforms.sensor_spec import TASK
from deftly_runtime.dataset_statistics import DatasetStatistics

ADAPTER_STEPS = 1500
FULL_LEARNING_RATE = 1e-3
FULL_EPOCHS = 40
"""Both are low, since a few demonstrations would soon overwrite what the others taught."""
CORRECTION_FRACTION = 0.5
MIXED_STEPS = 1500
LEROBOT_LEARNING_RATE = 1e-5
"""A tenth of the rate that LeRobot trains its far larger networks with."""


def finetune_on_data(source: PolicySource, data: Dataset, config: ContinualConfig, writer: RunWriter) -> None:
    """Start, resume or complete the new run. The source is only read."""
    run = writer.run
    adaptation = config.adaptation
    require_outside(run.path, [source.path], "the policy that it starts from")
    require_outside(run.path, data.paths, "the dataset")
    leaves = source.policy.list_leaves()
    require(
        not any(isinstance(leaf, ExportedPolicyConfig) for leaf in leaves),
        "An exported graph has no gradient with respect to its weights, so it cannot learn from demonstrations. "
        "Fine-tune the run that it was exported from, or distill it first.",
    )
    statistics = source.load_statistics()
    known = tuple(dict.fromkeys([*(statistics.instructions if statistics else ()), *adaptation.existing_instructions]))
    data = replace(data, tasks=[adaptation.instruction] * len(data)) if adaptation.instruction else data
    instructions = list_instructions(data)
    has_adapters = isinstance(source.policy, TaskRouterConfig)
    trained = source.policy.get_children()[0] if has_adapters else source.policy
    features = trained.get_features()
    validate_dataset_schema(features, data, same_declarations=True)
    demos = read_demonstrations(data, features.observations, features.action, range(len(data)))
    wraparounds = find_undeclared_wraparounds(
        features.action_geometry, demos.actions, demos.ends, list_rate_dims(features.actions)
    )
    wrapping_names = ", ".join(features.actions[dim].name for found in wraparounds for dim in found.columns)
    require(
        not wrapping_names,
        f"{wrapping_names} wraps around in {data.source}, but {source.path} learned it as a plain number. "
        "Train one run on both datasets.",
    )
    if adaptation.method == "auto" and INTERVENTION_KEY in data.shapes:  # of this policy, however they are worded
        adaptation = replace(adaptation, method="full")
    adds_adapter = _should_add_adapter(adaptation, known, instructions, has_adapters)
    imitated = select_imitated_frames(demos, features, trained.get_spec().n_executed, trim_idle=False)
    is_corrections = INTERVENTION_KEY in data.shapes and not adds_adapter
    new_fraction = adaptation.new_data_fraction or (CORRECTION_FRACTION if is_corrections else 1.0)
    require(new_fraction == 1 or not adds_adapter, "--new-data-fraction requires --method full.")
    require(new_fraction < 1 or not adaptation.old_data, "--old-data requires a --new-data-fraction below 1.")
    old_demos = _read_old_demonstrations(source, features, adaptation.old_data) if new_fraction < 1 else None
    old_paths = old_demos.source.paths if old_demos else ()
    require_outside(run.path, old_paths, "the dataset")
    data_options = get_data_options(source.run) if source.run else {}
    trim_idle = bool(data_options.get("trim_idle"))
    method_note = f"as an adapter, which acts when `{TASK}` is like {instructions[0]!r}" if adds_adapter else "in full"
    note = f"Fine-tuned on {len(data)} more episodes, {method_note}."
    if old_demos:
        note += f" They fill {new_fraction:.0%} of each batch, and {len(old_demos.ends)} earlier episodes the rest."
    policy = _add_adapter(source.policy, data, known, adaptation.rank) if adds_adapter else source.policy
    model = ResolvedPolicyConfig(
        policy.with_actions(source.get_declared_actions()),
        (*source.config.notes, note, *imitated.notes),
        # If the source does not record its training episodes, a partial list would pass the others off as held out.
        source.config.initial_state_hashes and (*source.config.initial_state_hashes, *list_initial_state_hashes(demos)),
        source.config.episode_hashes and (*source.config.episode_hashes, *demos.compute_episode_hashes()),
        tuple(map(run.format_path, (*old_paths, *data.paths))) if old_paths and data.paths else (),
    )
    is_lerobot = any(isinstance(leaf, LeRobotPolicyConfig) for leaf in leaves)
    batch_size = config.training.batch_size or (old_demos and data_options.get("batch_size"))
    batch_size = batch_size or (64 if features.has_visual_sensors or is_lerobot else 512)
    step_count = ADAPTER_STEPS if adds_adapter else min(max(FULL_EPOCHS * data.frames // batch_size, 20), ADAPTER_STEPS)
    step_count = MIXED_STEPS if old_demos else step_count
    default_rate = None if adds_adapter and _takes_lora(trained) else FULL_LEARNING_RATE
    learning_rate = config.training.learning_rate or (LEROBOT_LEARNING_RATE if is_lerobot else default_rate)
    training = replace(config.training.with_defaults(step_count, batch_size), learning_rate=learning_rate)

    def write_weights(stored: ResolvedPolicyConfig) -> None:
        from deftly.algorithms.adaptation import prepare_adapter, prepare_full_tuning
        from deftly.algorithms.behavior_cloning import BehaviorCloning
        from deftly.features.windows import ImitationWindows, MixedBatchSource
        from deftly.models.initialization import seed_initialization

        def build_windows(episodes: Demonstrations) -> ImitationWindows:
            targets = relabel_actions(episodes, leaves[0]) if isinstance(leaves[0], DiffusionPolicyConfig) else episodes
            return ImitationWindows(targets, features, trained.get_spec(), trim_idle, build_instructions(trained))

        dataset = build_windows(demos)
        with seed_initialization(training.seed):
            module = (
                prepare_adapter(source, stored.policy, dataset)
                if adds_adapter
                else prepare_full_tuning(source, dataset)
            )
        batches = MixedBatchSource(dataset, build_windows(old_demos), new_fraction) if old_demos else dataset
        writer.fit_algorithm(BehaviorCloning(module), batches, training)

    def compute_statistics(stored: ResolvedPolicyConfig) -> DatasetStatistics:
        added = compute_dataset_statistics(demos, stored.policy.get_features())
        return merge_statistics(replace(statistics, instructions=list(known)), added) if statistics else added

    manifest_config: dict[str, Any] = {
        "command": "finetune-data",
        "options": flatten_options(replace(config, training=training)),
        "data": compute_data_identity(demos, features.sensors) | {"instructions": instructions},
        DATA_OPTIONS: data_options,
    }
    del manifest_config["options"]["old_data"]  # the source's digest implies the content, and the path may change
    manifest_config |= describe_source(source.compute_digest(), source.policy)
    writer.complete_run(
        manifest_config, model, write_weights, compute_statistics, demos=demos, notes=[note, *imitated.notes]
    )


def _read_old_demonstrations(source: PolicySource, features: FeatureSpec, paths: Sequence[str]) -> Demonstrations:
    """Return the episodes that `source` was trained on, from `paths` or from where it last read them."""
    found_paths = [Path(path).expanduser() for path in paths] or [
        source.path / path for path in source.config.data_paths
    ]
    hint = "Give it with --old-data, or train on the new data alone with --new-data-fraction 1, which may forget."
    require(
        found_paths and all(path.exists() for path in found_paths),
        f"The new data is mixed with the training data of {source.path}, which is not at "
        f"{', '.join(map(str, found_paths)) or 'any known path'}. {hint}",
    )
    data = open_dataset(found_paths)
    validate_dataset_schema(features, data, same_declarations=True)
    if not (known_hashes := set(source.config.episode_hashes)):
        return read_demonstrations(data, features.observations, features.action, range(len(data)))
    demos = read_demonstrations(data, features.observations, features.action, range(len(data)), allow_non_finite=True)
    indices = [index for index, digest in enumerate(demos.compute_episode_hashes()) if digest in known_hashes]
    require(indices, f"{data.source} has no episode that {source.path} was trained on. {hint}")
    return demos.select(indices)


def _takes_lora(policy: PolicyConfig) -> bool:
    """Whether an adapter can be trained from scratch around the backbone. Otherwise it is a copy of the policy."""
    return isinstance(policy, DiffusionPolicyConfig) and not policy.diffusion.distilled


def _add_adapter(policy: PolicyConfig, data: Dataset, known: tuple[str, ...], rank: int) -> TaskRouterConfig:
    if not isinstance(policy, TaskRouterConfig):
        text_sensor = policy.get_features().text_sensor
        text_sensor = text_sensor or resolve_sensors(data, [Selector(TASK, TASK, ())], SensorConfig())[0]
        require(
            not text_sensor.is_vision_language,
            f"Adapters are selected by a sentence embedding, which {text_sensor.encoder} does not give.",
        )
        policy = TaskRouterConfig((policy,), (known,), (None,), text_sensor)
    first = policy.members[0]
    return replace(
        policy,
        members=(*policy.members, first),
        instructions=(*policy.instructions, list_instructions(data)),
        lora_ranks=(*policy.lora_ranks, rank if _takes_lora(first) else None),
    )


def _should_add_adapter(
    config: AdaptationConfig, known: tuple[str, ...], instructions: tuple[str, ...], has_adapters: bool
) -> bool:
    repeated = [text for text in instructions if text in known]
    hint = "what it can do already, with --existing-instructions TEXT."
    if config.method == "auto" and instructions and not repeated:
        require(
            known,
            f"The run records no instruction, so {instructions[0]!r} may or may not be new to it. For a new task, say "
            f"{hint} For more of the same, give --method full.",
        )
    if config.method == "full" or (config.method == "auto" and (repeated or not instructions)):
        require(not has_adapters, "A run with adapters takes only new instructions, since they all share its backbone.")
        return False
    require(instructions, "The data has no instruction to select the adapter by. Give one with --instruction.")
    require(known, f"The run records no instruction. Say {hint}")
    require(not repeated, f"The run knows {''.join(repeated[:1])!r} already. Give another --instruction.")
    return True
