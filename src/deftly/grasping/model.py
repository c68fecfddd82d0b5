"""A grasp generator and the scorer that ranks its samples."""

from pathlib import Path

from torch import nn

from deftly.grasping.energy import EnergyGenerator
from deftly.grasping.flow import FlowGenerator
from deftly.grasping.latent import LatentGenerator
from deftly.grasping.networks import Scorer
from deftly.models.initialization import seed_initialization
from deftly.runs.checkpoint import load_weights

GraspGenerator = FlowGenerator | EnergyGenerator | LatentGenerator
GENERATOR_CLASSES: dict[str, type[GraspGenerator]] = {
    "flow": FlowGenerator,
    "energy": EnergyGenerator,
    "latent": LatentGenerator,
}


class GraspModel(nn.Module):
    def __init__(self, method: str, seed: int = 0) -> None:
        super().__init__()
        with seed_initialization(seed):
            self.generator = GENERATOR_CLASSES[method]()
            self.scorer = Scorer()


def load_generator(method: str, weights_path: Path) -> GraspGenerator:
    generator = GraspModel(method).generator
    load_weights(weights_path, generator)
    return generator.eval().requires_grad_(False)
