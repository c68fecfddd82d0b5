"""Geodesic flow matching with an equivariant vector field, after EquiGraspFlow (Lim et al. 2024)."""

import torch
from torch import Tensor, nn

from deftly.diffusion.config import DiffusionConfig
from deftly.diffusion.model import DiffusionModel
from deftly.diffusion.samplers import DDIM
from deftly.diffusion.schedules import Flow
from deftly.diffusion.solver import Solver
from deftly.grasping.networks import POSE_SPACE, VelocityNetwork, flip_grasps
from deftly.randomness import sample_normal

NOISE_SAMPLES_PER_CLOUD = 2
TIME_GRIDS = ((1.0, 0.65, 0.35, 0.125, 0.0), (0.6, 0.4, 0.2, 0.0))
"""One grid per solver pass. The second pass treats the first's result as a noisy grasp, which corrects small errors."""


class _LowNoiseFlow(Flow):
    """Biases training times toward t = 0, where errors of a few millimeters are resolved."""

    def sample_training_times(self, count: int, generator: torch.Generator) -> Tensor:
        return super().sample_training_times(count, generator) ** 1.5


class FlowGenerator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.diffusion = DiffusionModel(VelocityNetwork(), POSE_SPACE, DiffusionConfig("flow"), 1, 0)
        self.diffusion.process = _LowNoiseFlow()

    def compute_loss(self, batch: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        """Pair each noise sample with the nearest of the cloud's target grasps, which keeps flow paths short."""
        targets = torch.cat([batch["pose_vectors"], flip_grasps(batch["pose_vectors"])], 1)
        noise = POSE_SPACE.map_gaussian(sample_normal(generator, len(targets), NOISE_SAMPLES_PER_CLOUD, 7).to(targets))
        cosines = (noise[:, :, None, 3:] * targets[:, None, :, 3:]).sum(-1).abs().clamp(max=1)
        distances = (noise[:, :, None, :3] - targets[:, None, :, :3]).square().sum(-1) + 2 * (2 * cosines.acos()) ** 2
        clean = targets.gather(1, distances.argmin(-1, keepdim=True).expand(-1, -1, 7))
        # The square root makes the loss fit the nearest mode of the velocity instead of the mean of several.
        return (self.diffusion.compute_loss(clean, batch["clouds"], generator, noise=noise) + 1e-3).sqrt().mean()

    def sample_poses(self, clouds: Tensor, initial_poses: Tensor, generator: torch.Generator) -> Tensor:
        """Return pose vectors ``(B, K, 7)``, from `initial_poses` sampled from the prior or from a subset of it."""
        poses = initial_poses
        for times in TIME_GRIDS:
            solver = Solver(POSE_SPACE, DDIM(), self.diffusion.process.get_levels(torch.tensor(times)))
            poses = solver.sample(self.diffusion.build_denoiser(clouds), poses, start=poses)
        return poses
