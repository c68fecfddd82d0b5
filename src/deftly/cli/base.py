"""The base class of commands, and the argument types that several of them use."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from deftly.cli.flags import FlagGroup, Metavar
from deftly.errors import DeftlyError
from deftly.reports.outputs import get_output_paths, replace_outputs

DataArgument = Annotated[tuple[str, ...], Metavar("DATA", is_positional=True)]
RunArgument = Annotated[Path, Metavar("RUN", is_positional=True)]
ActionKinds = tuple[Literal["position", "delta", "velocity"], ...]
CommandOutput = tuple[dict[str, Any], Sequence[tuple[str, ...]]]
"""The object that ``--json`` prints, and the table rows that are printed without it."""


class NoResultError(DeftlyError):
    """The input was valid, but the command found no result. `result` is the object that ``--json`` prints."""

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.result = {"reason": message} if result is None else result


@dataclass(frozen=True, kw_only=True)
class Command:
    """A parsed command. Each field is a flag, whose docstring is its help. Calling the command runs it."""

    usages: ClassVar[tuple[str, ...]] = ()
    """The forms of the arguments, for `--help`. Default: the required arguments."""
    common_flags: ClassVar[tuple[str, ...]] = ()
    """If not empty, `--help` describes these flags and only names the others."""

    json: bool = False
    """Print the result as one JSON object."""
    options: Mapping[str, Any] = field(default_factory=dict, metadata={"is_flag": False})
    """The flags of `list_option_groups` that were passed. The Python function supplies the others' defaults."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        """Return the flags that the Python function takes as ``**options``."""
        return []

    def __call__(self) -> CommandOutput:
        raise NotImplementedError

    def get_arguments(self) -> dict[str, Any]:
        """Return the fields that are not None and `options`, as keywords for the Python function."""
        values = {name: value for name, value in vars(self).items() if name not in ("json", "options")}
        return {name: value for name, value in values.items() if value is not None} | dict(self.options)

    def guard_outputs(self, command: str, output_directory: Path) -> AbstractContextManager[None]:
        """Return a context after which the files of `command` exist only if the block wrote them and succeeded."""
        return replace_outputs(get_output_paths(command, output_directory).values(), self.get_arguments().values())


def format_report_rows(result: Any) -> list[tuple[str, str]]:
    return [("Report", result.report)] if getattr(result, "report", None) else []
