"""Datasets and policies as ordinary torch objects, for a training loop of one's own."""

from dataclasses import replace
from typing import Any, NamedTuple, Unpack

from deftly.algorithms.config import TrainConfig
from deftly.algorithms.run_writer import RunWriter, save_untrained_weights
from deftly.algorithms.train import create_training_job
from deftly.algorithms.training_plan import plan_training, relabel_actions
from deftly.api import resolve_train_config
from deftly.data.formats import DataSource, open_dataset
from deftly.data.mixture import select_episodes
from deftly.errors import require
from deftly.features.compatibility import validate_dataset_schema
from deftly.features.config import InputConfig
from deftly.features.demonstrations import read_demonstrations
from deftly.features.statistics import compute_dataset_statistics
from deftly.features.windows import ImitationWindows
from deftly.files import StrPath
from deftly.inference.source import build_instructions, open_policy
from deftly.option_types import InferenceOptions, TrainOptions
from deftly.options import flatten_options, validate_option_names
from deftly.policies.base import PolicyModel
from deftly.policies.config import DiffusionPolicyConfig, ResolvedPolicyConfig
from deftly.runs.directory import RunDirectory
from deftly_runtime.dataset_statistics import DatasetStatistics


class _RunMetadata(NamedTuple):
    """What a run directory holds besides the weights."""

    config: ResolvedPolicyConfig
    statistics: DatasetStatistics | None


class WindowDataset(ImitationWindows):
    """A torch `Dataset` with one window for each frame that a person drove. It also has `sample_batch`, for `Trainer`.

    An item maps each observation to its history ``(n_obs, ...)``, `action` to ``(horizon, A)``, and `action_is_pad` to
    a mask ``(horizon,)`` that is True past the episode's end, where the last action repeats. Values are in the data's
    units. Images are uint8 ``(sensor_frames, H, W, 3)``, downsampled once and served from the frame cache.

    Args:
        data: Whatever `open_dataset` takes.
        model: Give exactly the observations, history and horizon of this policy.
        options: Without `model`, the options of `train` that select features, such as `obs`, `n_obs`, `horizon`,
            `image_size` and `episodes`. With it, only `episodes`. No episode is held out unless `holdout` is given.

    Raises:
        InputError: If the data lacks a feature, or an option is invalid.
    """

    def __init__(self, data: DataSource, model: PolicyModel | None = None, **options: Any) -> None:
        dataset = open_dataset(data)
        validate_option_names(options, flatten_options(InputConfig()) if model is None else ["episodes"])
        if model is None:
            defaults = {"holdout": 0, "n_executed": 1, "trim_idle": False}
            plan = plan_training(dataset, resolve_train_config(None, defaults | options))
            split = plan.config.split
            super().__init__(
                plan.demos, plan.policy.features, plan.policy.horizons, bool(split.trim_idle), None, split.data_weights
            )
            return
        features = model.config.get_features()
        validate_dataset_schema(features, dataset)
        episodes = select_episodes(dataset, options.get("episodes"))
        demos = read_demonstrations(dataset, features.observations, features.action, episodes)
        if isinstance(leaf := model.config.list_leaves()[0], DiffusionPolicyConfig):
            demos = relabel_actions(demos, leaf)
        super().__init__(demos, features, model.spec, False, build_instructions(model.config))


def load_model(run: StrPath, *, unfinished: bool = False, **options: Unpack[InferenceOptions]) -> PolicyModel:
    """Load any policy as a torch module, with `compute_loss` and `sample_actions`.

    Args:
        run: Any policy that `load` takes.
        unfinished: Accept the last checkpoint of a run that was stopped.
        options: `n_executed` and the sampling options, in place of the run's own.

    Returns:
        The module, on the CPU and in evaluation mode. Its parameters require gradients, except those of frozen
        pretrained models.

    Raises:
        InputError: If `run` is not a finished policy.
    """
    source = open_policy(run, unfinished, options)
    model = source.load_model(raw_inputs=False).requires_grad_(True)
    model.load_preprocessors()
    config = replace(source.config, policy=source.policy.with_actions(source.get_declared_actions()), data_paths=())
    vars(model)["_run_metadata"] = _RunMetadata(config, source.load_statistics())
    return model.eval()


def build_model(
    data: DataSource, *, recipe: str | TrainConfig | None = None, **options: Unpack[TrainOptions]
) -> PolicyModel:
    """Build the untrained policy that `train` would start from, with its normalization fitted to the data.

    Args:
        data: Whatever `open_dataset` takes.
        recipe: As for `train`.
        options: As for `train`. No episode is held out unless `holdout` is given.

    Returns:
        The module, on the CPU and in training mode.

    Raises:
        InputError: If the data or an option is invalid.
    """
    job = create_training_job(open_dataset(data), resolve_train_config(recipe, {"holdout": 0} | options))
    model = job.initialize_algorithm(job.policy)[0].policy
    model.load_preprocessors()
    statistics = compute_dataset_statistics(job.plan.selected, job.policy.get_features())
    vars(model)["_run_metadata"] = _RunMetadata(job.resolve_config(), statistics)
    return model


def save_model(model: PolicyModel, out: StrPath) -> None:
    """Write a model as a run directory, which every other command takes.

    Args:
        model: From `load_model` or `build_model`, or a copy of one, such as `Trainer.fit` returns. The guard's limits
            are those of the data that it was built or trained with before.
        out: A new directory.

    Raises:
        InputError: If `out` already holds a run or other files.
    """
    metadata = vars(model).get("_run_metadata")
    require(metadata, "save_model takes a model from load_model or build_model.")
    assert metadata is not None
    run = RunDirectory(out)
    require(not run.is_finished, f"{run.path} already holds a finished run. Choose another directory.")
    config = {"command": "save", "options": {}}
    RunWriter(run).complete_run(
        config, metadata.config, lambda _: save_untrained_weights(run, model), lambda _: metadata.statistics
    )
