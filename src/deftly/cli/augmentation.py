"""The `augment` command."""

from dataclasses import dataclass
from pathlib import Path

import deftly
from deftly.augmentation.config import AugmentConfig
from deftly.cli.base import Command, CommandOutput, DataArgument
from deftly.cli.datasets import summarize_dataset
from deftly.cli.flags import FlagGroup, list_flag_groups


@dataclass(frozen=True)
class Augment(Command):
    data: DataArgument
    """The source dataset, in any supported format. It is only read."""
    out: Path
    """The output directory, for a LeRobot v3.0 dataset."""
    recipe: str | None = None
    """Supplies the defaults of the other options: pusht-backgrounds, metaworld-recovery or hindsight."""
    episodes: str | None = None
    """A range such as 0:80, or the name of an episode mask. Default: all episodes."""
    preview: bool = False
    """Stop after the three source episodes that preview.png shows. Repeat the command without this flag to resume."""

    @classmethod
    def list_option_groups(cls) -> list[FlagGroup]:
        return list_flag_groups(AugmentConfig())

    def __call__(self) -> CommandOutput:
        result, rows = summarize_dataset(deftly.augment(**self.get_arguments()))
        preview_path = str(self.out / "preview.png")
        return result | {"preview": preview_path}, [*rows, ("Preview", preview_path)]
