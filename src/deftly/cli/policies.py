"""The commands that train, configure and evaluate policies."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import deftly
from deftly.algorithms.config import ContinualConfig, DistillConfig, TrainConfig
from deftly.algorithms.online_rl.config import OnlineConfig
from deftly.cli.base import ActionKinds, Command, CommandOutput, DataArgument, RunArgument, format_report_rows
from deftly.cli.flags import FlagGroup, Metavar, format_flag, list_flag_groups, list_flags
from deftly.errors import require
from deftly.options import flatten_options
from deftly.policies.config import INFERENCE_OPTIONS
from deftly.training.config import CHECKPOINT_SECONDS

_OutputRun = Annotated[Path, Metavar("RUN")]
_NewRun = Annotated[Path, Metavar("RUN2")]
_ConfigFile = Annotated[Path | None, Metavar("FILE")]
_OptionalEnv = Annotated[str | None, Metavar("ENV")]
_OptionalData = Annotated[tuple[str, ...] | None, Metavar("DATA")]
_CONTINUAL_DOCSTRINGS = {
    "steps": "The number of optimizer steps. Default: 1500, or fewer for full on a small dataset alone.",
    "batch_size": "Examples per optimizer step. Default: 512, or 64 with cameras, point clouds or a LeRobot policy. "
    "With the old data mixed in, the run's own.",
    "learning_rate": "The peak learning rate. Default: depends on the method and the policy.",
}
"""For the fields of `TrainingConfig` whose defaults in `finetune --data` differ from those in `train`."""


def create_inference_group() -> FlagGroup:
    """Return the flags of `train` that can change after training, without their defaults."""
    config = TrainConfig()
    flags = (*list_flags(config.horizons), *list_flags(config.sampling))
    return FlagGroup(
        "Inference",
        "These override the policy's own values, without retraining.",
        [replace(flag, default=None) for flag in flags if flag.name in INFERENCE_OPTIONS],
    )


@dataclass(frozen=True)
class Quickstart(Command):
    out: _OutputRun = Path("runs/quickstart")
    """The run directory."""
    seed: int = 0
    """The random seed of the demonstrations, the training and the evaluation."""

    def __call__(self) -> CommandOutput:
        return _format_evaluation(deftly.quickstart(**self.get_arguments()))


@dataclass(frozen=True)
class Train(Command):
    common_flags = (
        *("data", "out", "recipe", "config", "obs", "action", "action_kinds"),
        *("steps", "batch_size", "learning_rate", "backbone", "horizon", "n_executed"),
    )

    data: DataArgument
    """A dataset in any supported format, or hf://owner/name. Several are mixed."""
    out: _OutputRun
    """The run directory."""
    recipe: Annotated[str | None, Metavar("NAME")] = None
    """Supplies the defaults of the other options: pusht-state, pusht-image, metaworld-state, metaworld-points,
    metaworld-language or vla; for long tasks, cube-hierarchy, scene-skills or video-plans; or, for data with rewards,
    idql, fql, dql, diffuser, adapt-diffuser or decision-diffuser."""
    config: _ConfigFile = None
    """A JSON file of options, such as a run's config.json. It overrides --recipe, and flags override it."""
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    """The interval between checkpoints."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. Default: a GPU if there is one."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        return list_flag_groups(TrainConfig())

    def __call__(self) -> CommandOutput:
        return _format_training(deftly.train(**self.get_arguments()))


@dataclass(frozen=True)
class Eval(Command):
    usages = ("RUN --env ENV", "RUN --data DATA ...")

    run: RunArgument
    """A run directory, an exported .onnx file, or a LeRobot checkpoint (its pretrained_model directory)."""
    env: _OptionalEnv = None
    """A simulator: so101/NAME, pusht, metaworld/NAME, ogbench/NAME, robosuite/NAME, a Gymnasium id, or a suite."""
    instruction: str | None = None
    """With --env, the instruction for a language-conditioned policy. Default: the task's own."""
    shift: tuple[str, ...] = ()
    """With --env, changes to the scene, applied together: camera, lighting, background or distractors. NAME:tuning
    draws from a separate set of appearances, for choosing options."""
    data: _OptionalData = None
    """A dataset, with whose held-out episodes the predicted actions are compared."""
    episodes: str | None = None
    """The number of episodes. With --data, also a range such as 80:100, or the name of a mask. Default: 100, or with
    --data all held-out episodes."""
    ticks: int | None = None
    """With --data, the number of actions of each chunk to compare. Default: 8."""
    seed: int = 0
    """Selects the initial states, which are disjoint from those of `collect`."""
    workers: int | None = None
    """With --env, the number of worker processes. Default: one per core."""
    report: bool = True
    """Add the result, with videos, to the run's report."""
    compiled: bool = True
    """Run the compiled graph instead of eager torch."""
    unfinished: bool = False
    """Accept the last checkpoint of a run that was stopped."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        return [create_inference_group()]

    def __call__(self) -> CommandOutput:
        _require_env_or_data(self.env, self.data)
        arguments = self.get_arguments()
        if self.episodes is not None and (self.env or self.episodes.isdecimal()):
            require(self.episodes.isdecimal(), f"With --env, --episodes must be a count, not {self.episodes!r}.")
            arguments["episodes"] = int(self.episodes)
        if self.env is not None:
            require(self.ticks is None, "--ticks requires --data.")
            from deftly.envs.registry import is_suite

            return _format_evaluation((deftly.evaluate_suite if is_suite(self.env) else deftly.evaluate)(**arguments))
        require(
            self.workers is self.instruction is None and not arguments.pop("shift", ()),
            "--workers, --instruction and --shift require --env.",
        )
        result = deftly.evaluate_on_data(**arguments)
        assessment = result.assessment
        tables: list[Any] = [result.format_joint_table(), result.format_rows(), assessment.format_error_table()]
        rows = [row for table in [*tables, assessment.format_camera_table()] if table for row in [*table, ("",)]]
        return asdict(result), [*rows, *format_report_rows(result), *assessment.format_rows()]


@dataclass(frozen=True)
class Suite(Command):
    env: Annotated[str, Metavar("SUITE", is_positional=True)]
    """metaworld/MT10, metaworld/DP3, or a comma-separated list of tasks."""
    out: Path
    """The output directory, for each task's dataset and run."""
    recipe: Annotated[str | None, Metavar("NAME")] = None
    """As for train. A recipe that observes the instruction trains a single policy for all tasks."""
    record: tuple[str, ...] = ()
    """The observations to record, as for collect --obs. Default: those of the recipe."""
    demonstrations: int = 50
    """The number of demonstrations to collect per task."""
    episodes: int = 50
    """The number of evaluation episodes per task."""
    steps: int | None = None
    """The number of optimizer steps. Default: the recipe's."""
    seed: int = 0
    """The random seed of the demonstrations, the training and the evaluation."""

    def __call__(self) -> CommandOutput:
        return _format_evaluation(deftly.suite(**self.get_arguments()))


@dataclass(frozen=True)
class Compare(Command):
    run: RunArgument
    """The run directory."""
    env: Annotated[str, Metavar("ENV")]
    """A simulator: so101/NAME, pusht, metaworld/NAME, or a Gymnasium id."""
    samplers: tuple[str, ...] = ()
    """The samplers to compare. Default: every distinct one that is valid for the run."""
    sampling_steps: tuple[int, ...] = ()
    """The step counts to compare. Default: 1, 2, 4 and 8."""
    grids: tuple[str, ...] = ()
    """The time grids to compare. Default: the run's own."""
    episodes: int = 200
    """The number of episodes per combination. All combinations use the same initial states."""
    seed: int = 1
    """Selects the initial states. It differs from the seed of eval, which can then confirm the recommendation."""
    workers: int | None = None
    """The number of worker processes. Default: one per core."""
    apply: bool = False
    """Store the recommended options in the run."""

    def __call__(self) -> CommandOutput:
        result = deftly.compare(**self.get_arguments())
        return asdict(result), [
            *result.format_table(),
            ("",),
            (result.format_recommendation(),),
            (f"Report: {result.report or 'not written'}",),
        ]


@dataclass(frozen=True)
class Configure(Command):
    run: RunArgument
    """The run directory."""
    action_kinds: ActionKinds = ()
    """Declares the action kinds, which driving a robot requires: one per action dimension, or one for all."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        return [create_inference_group()]

    def __call__(self) -> CommandOutput:
        options = deftly.configure(**self.get_arguments())
        return options, [(name, str(value)) for name, value in options.items()]


@dataclass(frozen=True)
class Distill(Command):
    run: RunArgument
    """The teacher: a run directory, an exported .onnx file, or a LeRobot checkpoint."""
    out: _NewRun
    """The student's run directory."""
    data: _OptionalData = None
    """The teacher's training data, if it has moved. For a teacher without one training dataset, such as an exported
    file, any dataset with its observations."""
    config: _ConfigFile = None
    """A JSON file of options, such as a student's config.json. Flags override it."""
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    """The interval between checkpoints."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. Default: a GPU if there is one."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        return list_flag_groups(DistillConfig())

    def __call__(self) -> CommandOutput:
        return _format_training(deftly.distill(**self.get_arguments()))


@dataclass(frozen=True, kw_only=True)
class Finetune(Command):
    usages = ("RUN --env ENV --out RUN2", "RUN --data DATA ... --out RUN2")

    run: RunArgument
    """The initial policy, which is only read: a run directory, an exported .onnx file (with --env), or a LeRobot
    checkpoint."""
    env: _OptionalEnv = None
    """The simulator for reinforcement learning: pusht, metaworld/NAME, ogbench/NAME, robosuite/NAME, or a Gymnasium
    id."""
    data: _OptionalData = None
    """Demonstrations of a new task, or more of a known one. Several datasets are mixed."""
    out: _NewRun
    """The new run directory."""
    config: _ConfigFile = None
    """A JSON file of options, such as a fine-tuned run's config.json. Flags override it."""
    workers: int | None = None
    """With --env, the number of simulator processes. Default: one per core."""
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    """The interval between checkpoints."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. Default: a GPU if there is one."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        continual_flags = [
            replace(flag, docstring=_CONTINUAL_DOCSTRINGS.get(flag.name, flag.docstring))
            for group in list_flag_groups(ContinualConfig())
            for flag in group.flags
        ]
        return [FlagGroup("With --env", "", list_flags(OnlineConfig())), FlagGroup("With --data", "", continual_flags)]

    def __call__(self) -> CommandOutput:
        _require_env_or_data(self.env, self.data)
        if self.env is None:
            require(self.workers is None, "--workers requires --env.")
            require(self.options.get("method") != "tune", "--method tune has been renamed to --method full.")
            self._validate_options(ContinualConfig(), "--env")
            return _format_training(deftly.finetune(**self.get_arguments()))
        self._validate_options(OnlineConfig(), "--data")
        result = deftly.finetune(**self.get_arguments())
        return asdict(result), [("Run", result.run), *result.format_rows(), *format_report_rows(result)]

    def _validate_options(self, config: Any, other_form_flag: str) -> None:
        for name in self.options:
            require(name in flatten_options(config), f"{format_flag(name)} requires {other_form_flag}.")


@dataclass(frozen=True)
class Compose(Command):
    usages = ("RUN RUN ... --out RUN2",)

    runs: Annotated[tuple[Path, ...], Metavar("RUN", is_positional=True)]
    """Run directories, exported .onnx files or LeRobot checkpoints. Their observations may differ, but their actions,
    control rate and horizon must match."""
    out: _NewRun
    """The new run directory."""
    weights: tuple[float, ...] = ()
    """One weight per policy. Default: equal weights."""

    def __call__(self) -> CommandOutput:
        result = deftly.compose(**self.get_arguments())
        return asdict(result), [("Run", result.run), ("Policy", *result.notes), *format_report_rows(result)]


def _require_env_or_data(env: str | None, data: tuple[str, ...] | None) -> None:
    require((env is None) != (data is None), "Pass exactly one of --env ENV and --data DATA.")


def _format_training(result: Any) -> CommandOutput:
    summary = f"{result.parameters:,} parameters, {result.steps:,} steps, {result.seconds:.0f} s"
    return asdict(result), [("Run", result.run), ("Trained", summary), ("Report", result.report)]


def _format_evaluation(result: Any) -> CommandOutput:
    return asdict(result), [*result.format_rows(), *format_report_rows(result)]
