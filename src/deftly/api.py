"""The commands that write a policy's run directory, as Python functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

from deftly.algorithms.compose import compose_policies
from deftly.algorithms.config import ContinualConfig, DistillConfig, TrainConfig
from deftly.algorithms.continual import finetune_on_data
from deftly.algorithms.distill import distill_policy
from deftly.algorithms.online_rl.config import OnlineConfig, TuningResult
from deftly.algorithms.run_writer import RunWriter
from deftly.algorithms.train import train_policy
from deftly.data.formats import DataSource, open_dataset
from deftly.devices import is_main_process, use_device
from deftly.errors import require
from deftly.files import StrPath, read_json, require_outside
from deftly.inference.source import open_policy, read_policy_config
from deftly.option_types import ContinualOptions, DistillOptions, OnlineOptions, TrainOptions
from deftly.options import apply_options, convert_value
from deftly.recipes.catalog import find_recipe
from deftly.runs.directory import RunDirectory
from deftly.training.broadcast import broadcast_object
from deftly.training.config import CHECKPOINT_SECONDS

if TYPE_CHECKING:
    from deftly.envs.task import Task
    from deftly.evaluation.results import Evaluation
    from deftly.training.callbacks import Callback

QUICKSTART_ENV = "metaworld/pick-place-v3"
QUICKSTART_DEMONSTRATIONS = 150


@dataclass(frozen=True)
class TrainResult:
    """What a training command reports."""

    run: str
    report: str
    steps: int
    loss: float
    seconds: float
    """Spent in the training loop, summed over resumptions."""
    parameters: int
    notes: tuple[str, ...]


def read_config_file(path: StrPath | None) -> dict[str, Any]:
    """Return the options in a JSON file, or in the config.json of a run directory."""
    if path is None:
        return {}
    file = RunDirectory(path).config if Path(path).expanduser().is_dir() else Path(path).expanduser()
    require(file.is_file(), f"There is no config file at {file}.")
    options = read_json(file)
    require(isinstance(options, dict), f"{file} must hold a JSON object of options.")
    return options


def resolve_train_config(recipe: str | TrainConfig | None, options: Mapping[str, Any]) -> TrainConfig:
    return apply_options(
        recipe if isinstance(recipe, TrainConfig) else find_recipe(recipe, options.get("process")), options
    )


def train(
    data: DataSource,
    out: StrPath,
    *,
    recipe: str | TrainConfig | None = None,
    config: StrPath | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    device: str | None = None,
    callbacks: Sequence["Callback"] = (),
    **options: Unpack[TrainOptions],
) -> TrainResult:
    """Train a policy. The same call again resumes it, or changes nothing.

    Args:
        data: Whatever `open_dataset` takes.
        out: The run directory.
        recipe: The name of a recipe, or a whole `TrainConfig`, which supplies the defaults.
        config: A JSON file of options, such as a run's config.json. It overrides `recipe`, and `options` override it.
        checkpoint_seconds: The interval between checkpoints. It has no effect on the weights.
        device: Such as ``cpu``, ``cuda:1`` or ``mps``. Default: a GPU if there is one.
        callbacks: Hooks into the training loop.
        options: Any field of any group in `TrainConfig`, such as ``obs=["state"]`` or ``steps=2000``.

    Returns:
        A summary of the run.

    Raises:
        InputError: If the data or an option is invalid, or `out` holds a different run.
        NonFiniteError: If training diverges.
    """
    resolved = resolve_train_config(recipe, read_config_file(config) | options)
    dataset = open_dataset(data, resolved.split.episodes)
    writer = RunWriter(RunDirectory(out), checkpoint_seconds, callbacks)
    require_outside(writer.run.path, dataset.paths, "the dataset")
    with use_device(device):
        train_policy(dataset, resolved, writer)
        return _summarize_run(writer.run)


def distill(
    run: StrPath,
    out: StrPath,
    *,
    data: DataSource | None = None,
    config: StrPath | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    device: str | None = None,
    callbacks: Sequence["Callback"] = (),
    **options: Unpack[DistillOptions],
) -> TrainResult:
    """Train a student that imitates a policy in one sampling step. It resumes as `train` does.

    Args:
        run: The teacher: any policy that `load` takes.
        out: The student's run directory.
        data: The teacher's training data, if it has moved or was given as arrays. For a teacher without one
            training dataset, such as an exported file or a composition, any data with its observations.
        config: As for `train`.
        checkpoint_seconds: As for `train`.
        device: As for `train`.
        callbacks: As for `train`.
        options: Any field of any group in `DistillConfig`, such as `method`.

    Returns:
        A summary of the student's run.

    Raises:
        InputError: If the teacher already takes one step, or the data is missing.
    """
    resolved = apply_options(DistillConfig(), read_config_file(config) | options)
    writer = RunWriter(RunDirectory(out), checkpoint_seconds, callbacks)
    with use_device(device):
        distill_policy(open_policy(run), data, resolved, writer)
        return _summarize_run(writer.run)


def compose(runs: Sequence[StrPath], out: StrPath, *, weights: Sequence[float] = ()) -> TrainResult:
    """Write a run that samples from several policies at once.

    Args:
        runs: Any policies that `load` takes, with the same actions, control rate and horizon.
        out: The new run directory.
        weights: One for each policy. Default: equal.

    Returns:
        A summary of the new run.

    Raises:
        InputError: If the policies are not compatible.
    """
    paths = [runs] if isinstance(runs, str | Path) else runs
    compose_policies(list(map(open_policy, paths)), weights, RunWriter(RunDirectory(out)))
    return _summarize_run(RunDirectory(out))


@overload
def finetune(
    run: StrPath,
    env: "str | Task",
    out: StrPath,
    *,
    config: StrPath | None = None,
    workers: int | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    device: str | None = None,
    callbacks: Sequence["Callback"] = (),
    **options: Unpack[OnlineOptions],
) -> TuningResult: ...


@overload
def finetune(
    run: StrPath,
    *,
    data: DataSource,
    out: StrPath,
    config: StrPath | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    device: str | None = None,
    callbacks: Sequence["Callback"] = (),
    **options: Unpack[ContinualOptions],
) -> TrainResult: ...


def finetune(
    run: StrPath,
    env: "str | Task | None" = None,
    out: StrPath | None = None,
    *,
    data: DataSource | None = None,
    config: StrPath | None = None,
    workers: int | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    device: str | None = None,
    callbacks: Sequence["Callback"] = (),
    **options: Any,
) -> TuningResult | TrainResult:
    """Improve a policy by reinforcement learning in `env`, or on the demonstrations `data`. It resumes like `train`.

    Args:
        run: Any policy that `load` takes. It is not changed.
        env: A simulator. If training in it does not help, `out` holds the policy as it was.
        out: The new run directory.
        data: Demonstrations of a new task, more of an old one, or corrections. Only corrections need the old data.
        config: As for `train`.
        workers: With `env`, the number of simulator processes. Default: one per core.
        checkpoint_seconds: As for `train`.
        device: As for `train`.
        callbacks: As for `train`.
        options: With `env`, any field of `OnlineConfig`. With `data`, any field of any group in `ContinualConfig`.

    Returns:
        With `env` a `TuningResult`, and with `data` a `TrainResult`.

    Raises:
        InputError: If the policy does not fit the simulator or the data, or the method is not valid for it.
    """
    require((env is None) != (data is None), "Give one of env (--env) and data (--data).")
    require(out is not None, "Give out, the new run directory.")
    options = read_config_file(config) | options
    writer = RunWriter(RunDirectory(out or ""), checkpoint_seconds, callbacks)
    if data is not None:
        require(workers is None, "workers goes with env.")
        resolved = apply_options(ContinualConfig(), options)
        with use_device(device):
            finetune_on_data(open_policy(run), open_dataset(data), resolved, writer)
            return _summarize_run(writer.run)
    from deftly.algorithms.online_rl.finetune import finetune_in_simulator
    from deftly.envs.registry import find_task

    online_config = apply_options(OnlineConfig(), options)
    with use_device(device):
        finetune_in_simulator(open_policy(run), find_task(env or ""), online_config, workers, writer)
        result = _summarize_run(writer.run)
    summary = read_json(writer.run.tuning)
    step_counts = summary.pop("practice")["ticks"]
    return TuningResult(
        result.run, result.report, rounds=len(step_counts), ticks=sum(step_counts), seconds=result.seconds, **summary
    )


def _summarize_run(run: RunDirectory) -> TrainResult:
    return convert_value(broadcast_object(_read_result(run) if is_main_process() else None), TrainResult, "result")


def _read_result(run: RunDirectory) -> TrainResult:
    if not run.report.exists():
        from deftly.evaluation.report import write_report  # matplotlib is slow to import

        write_report(run)
    metrics = read_json(run.metrics)
    last = (metrics["history"] or [{"step": 0, "loss": 0.0}])[-1]  # a composition is not trained
    notes = read_policy_config(run).notes
    return TrainResult(
        str(run.path), str(run.report), last["step"], last["loss"], metrics["seconds"], metrics["parameters"], notes
    )


def quickstart(out: StrPath = "runs/quickstart", *, seed: int = 0) -> "Evaluation":
    """Collect Meta-World pick-place demonstrations, train a policy, and evaluate it on 100 new initial states.

    Args:
        out: The run directory, which also gets the demonstrations.
        seed: Seeds the demonstrations, the training and the evaluation.

    Returns:
        The evaluation.
    """
    from deftly.envs.collect import collect
    from deftly.evaluation.simulated import evaluate

    run = RunDirectory(out)
    run.validate_available()
    require(
        run.demonstrations.exists() or not run.manifest.exists(),
        f"{run.path} holds a different run. Choose another --out.",
    )
    data = collect(QUICKSTART_ENV, run.demonstrations, episodes=QUICKSTART_DEMONSTRATIONS, seed=seed)
    train(data, out, recipe="metaworld-state", seed=seed)
    return evaluate(out, QUICKSTART_ENV, episodes=100, seed=seed)
