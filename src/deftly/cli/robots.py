"""The commands `export`, `serve`, `dry-run` and `trials`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import deftly
from deftly.cli.base import ActionKinds, Command, CommandOutput, RunArgument
from deftly.cli.flags import FlagGroup, Metavar, create_flag_group
from deftly.cli.policies import create_inference_group
from deftly.errors import DeftlyError, require
from deftly_runtime.limits import format_limits


@dataclass(frozen=True)
class Export(Command):
    run: RunArgument
    """A run directory, an exported .onnx file, or a LeRobot checkpoint (its pretrained_model directory)."""
    out: Annotated[Path, Metavar("FILE")]
    """The .onnx file to write."""
    prefix: bool = False
    """Add the inputs prefix and prefix_mask, with which the controller blends chunks."""
    precision: Literal["float32", "int8"] = "float32"
    """int8 makes a large backbone smaller and faster. The quantization error is measured and printed."""
    instructions: tuple[str, ...] = ()
    """Instructions to embed in the file, in addition to those of the training data."""
    action_kinds: ActionKinds = ()
    """The action kinds to store, if the policy does not declare them: one per action dimension, or one for all."""
    rate: float | None = None
    """The control rate in Hz to store, if the policy does not declare it."""
    speed_scale: float | None = None
    """A factor in (0, 1] on the speed limits that the file stores."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        return [create_inference_group()]

    def __call__(self) -> CommandOutput:
        result = deftly.export(**self.get_arguments())
        return asdict(result), [
            ("File", f"{result.path} ({result.bytes / 1e6:,.1f} MB, {result.precision})"),
            ("Inputs", ", ".join(f"{key} {shape}" for key, shape in result.inputs.items())),
            ("Error against eager", f"{result.mean_error:.2g} on average, {result.max_error:.2g} at most"),
            (format_limits(result.limits),),
        ]


@dataclass(frozen=True)
class _GuardFlags:
    """Each list has one value per action dimension, or one for all. The defaults come from the training data."""

    action_kinds: ActionKinds | None = None
    """The action kinds, if the policy does not declare them."""
    low: tuple[float, ...] | None = None
    """The lower bound of the actions, in their units."""
    high: tuple[float, ...] | None = None
    """The upper bound of the actions, in their units."""
    max_step: tuple[float, ...] | None = None
    """The maximum change between consecutive control steps. It replaces the default, which may be smaller."""
    speed_scale: float | None = None
    """A factor in (0, 1] on every speed limit, so it can only slow the robot down."""
    rate: float | None = None
    """The robot's control rate in Hz. Above the policy's own, the limits per step shrink in proportion."""


def _rename_action_kinds(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` with `action_kinds` under the name that `Guard` takes."""
    return {"kinds" if name == "action_kinds" else name: value for name, value in arguments.items()}


@dataclass(frozen=True)
class Serve(Command):
    run: RunArgument
    """A run directory, an exported .onnx file, or a LeRobot checkpoint (its pretrained_model directory)."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback address requires an API key."""
    port: int = 8000
    """The TCP port. 0 selects a free one."""
    api_key: str | None = None
    """The key that clients must send. Prefer $DEFTLY_API_KEY, which other users cannot see."""
    guard: bool = True
    """Validate observations, and clip actions."""
    device: str = "cpu"
    """cpu, cuda or mps."""
    precision: Literal["float32", "int8"] = "float32"
    """int8 makes a large backbone faster."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        return [create_flag_group("Guard", _GuardFlags()), create_inference_group()]

    def __call__(self) -> CommandOutput:
        metrics = deftly.serve(**_rename_action_kinds(self.get_arguments()))
        return metrics, [(name, str(value)) for name, value in metrics.items()]


@dataclass(frozen=True)
class DryRun(Command):
    run: RunArgument
    """A run directory, an exported .onnx file, or a LeRobot checkpoint (its pretrained_model directory)."""
    data: Annotated[str, Metavar("DATA")]
    """A recording from the robot in its current setup. Its last episode must start as a demonstration does."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        return [create_flag_group("Guard", _GuardFlags())]

    def __call__(self) -> CommandOutput:
        from deftly.serving.dataset_dry_run import dry_run_on_dataset

        if not (result := dry_run_on_dataset(**_rename_action_kinds(self.get_arguments()))).ok:
            raise DeftlyError(f"The dry run failed.\n{result}")
        return asdict(result), [(line,) for line in str(result).splitlines()]


@dataclass(frozen=True)
class Trials(Command):
    log: Annotated[Path, Metavar("LOG", is_positional=True)]
    """The trial log, such as trials.jsonl."""
    add: Literal["success", "failure"] | None = None
    """Append a trial with this outcome before reporting."""
    policy: str = ""
    """The policy label of the added trial. Each label is counted separately."""
    note: str = ""
    """Free text to store with the added trial."""

    def __call__(self) -> CommandOutput:
        log = deftly.Trials(self.log)
        if self.add:
            log.add(self.add == "success", policy=self.policy, note=self.note)
        require(summary := log.summary(), f"{self.log} has no trials. Record one with --add success.")
        rows = [(label or "Success", str(statistics)) for label, statistics in summary.items()]
        return {"policies": {label: asdict(statistics) for label, statistics in summary.items()}}, rows
