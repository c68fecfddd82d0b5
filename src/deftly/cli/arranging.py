"""The `arrange` command."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import deftly
from deftly.cli.base import Command, CommandOutput
from deftly.cli.flags import Metavar


@dataclass(frozen=True)
class Arrange(Command):
    scene: Annotated[Path, Metavar("SCENE", is_positional=True)]
    """A JSON file with the table's size and each object's name, size, position and yaw, in meters and radians."""
    prompt: str
    """The instruction, such as 'put the cups in a row', 'set the table' or 'move the mug left of the laptop'."""
    out: Path = Path("runs/arrangement")
    """The output directory, for arrangement.json and arrangement.png."""
    model: Path | None = None
    """A run of deftly.arranging.training.train_arranger. Default: the pretrained model."""
    seed: int = 0
    """The random seed."""

    def __call__(self) -> CommandOutput:
        with self.guard_outputs("arrange", self.out):
            return self._run_arrange()

    def _run_arrange(self) -> CommandOutput:
        from deftly.arranging.visualization import write_arrangement

        result = deftly.arrange(self.scene, self.prompt, model=self.model, seed=self.seed)
        paths = write_arrangement(result, self.out)
        rows = [("Move", "Object", "x", "y", "Yaw")]
        for move_number, (index, (x, y, yaw)) in enumerate(result.moves, 1):
            name = result.scene.items[index].name
            rows.append((str(move_number), name, f"{x:.3f}", f"{y:.3f}", f"{math.degrees(yaw):.0f}°"))
        return result.to_dict() | paths, [*rows, ("",), *((key.capitalize(), path) for key, path in paths.items())]
