"""The model and training configurations of a grasper. Their field names are keys of the run manifest."""

from dataclasses import dataclass

from deftly.errors import require_choice, require_range
from deftly.grasping.gripper import Gripper

RUN_KIND = "grasper"
METHODS = ("flow", "energy", "latent")


@dataclass(frozen=True)
class GrasperConfig:
    """Everything that inference needs besides the weights."""

    method: str = METHODS[0]
    gripper: Gripper = Gripper()

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)


@dataclass(frozen=True)
class GrasperTrainingConfig:
    objects: int = 4000
    """The number of objects for antipodal grasps. Half as many more are used for the generator's samples."""
    steps: int = 5000
    """Optimizer steps in each of the three stages."""
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("objects", self.objects, 2, 50_000)
        require_range("steps", self.steps, 1, 10_000_000)
        require_range("seed", self.seed, 0, 2**32 - 1)
