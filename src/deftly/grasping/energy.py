"""An energy over grasps, sampled by annealed Langevin dynamics, after SE(3)-DiffusionFields (Urain et al. 2023)."""

import torch
from torch import Tensor, nn

from deftly.diffusion.samplers import Langevin
from deftly.diffusion.schedules import VarianceExploding
from deftly.diffusion.solver import Solver
from deftly.diffusion.types import Estimate, NoiseLevel
from deftly.geometry import lazy_roma as roma
from deftly.grasping.clouds import LENGTH_SCALE
from deftly.grasping.networks import POSE_SPACE, subsample_points
from deftly.models.layers import TimeEmbedding, build_mlp
from deftly.randomness import sample_normal

POINT_COUNT = 64
HIDDEN_DIM = 64
SAMPLING_STEPS = 24


class EnergyGenerator(nn.Module):
    """A PointNet on the cloud in the gripper frame, trained by denoising score matching."""

    def __init__(self) -> None:
        super().__init__()
        self.process = VarianceExploding(0.05, 2.2)
        self.points = build_mlp(6, 32, HIDDEN_DIM)
        self.time = TimeEmbedding(2 * HIDDEN_DIM)
        self.head = nn.Sequential(
            build_mlp(2 * HIDDEN_DIM, 4 * HIDDEN_DIM, 2 * HIDDEN_DIM), nn.SiLU(), nn.Linear(2 * HIDDEN_DIM, 1)
        )

    def _to_gripper_frame(self, clouds: Tensor, pose_vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points ``(B, K, POINT_COUNT, 3)`` in each gripper frame, and its rotation ``(B, K, 3, 3)``."""
        rotations = roma.unitquat_to_rotmat(pose_vectors[..., 3:])
        offsets = subsample_points(clouds, POINT_COUNT)[:, None, :, :3] / LENGTH_SCALE - pose_vectors[..., None, :3]
        return (offsets[..., None] * rotations[:, :, None]).sum(-2), rotations

    def _compute_local_energy(self, local_points: Tensor, t: Tensor) -> Tensor:
        features = self.points(torch.cat([local_points, torch.tanh(3 * local_points)], -1)).float()
        time_embedding = self.time(torch.stack([t, 0 * t], -1).view(-1, 2))[:, None]
        return self.head(torch.cat([features.amax(2), features.mean(2)], -1) + time_embedding)[..., 0].float()

    def compute_energy(self, clouds: Tensor, pose_vectors: Tensor, t: float = 0.1) -> Tensor:
        """Return differentiable energies ``(B, K)``, which are low at good grasps. A larger `t` smooths them."""
        return self._compute_local_energy(self._to_gripper_frame(clouds, pose_vectors)[0], pose_vectors.new_tensor(t))

    def _predict_noise(self, clouds: Tensor, pose_vectors: Tensor, t: Tensor) -> Tensor:
        """Return the energy's gradient in the tangent space: the net force and torque of the per-point gradients."""
        local_points, rotations = self._to_gripper_frame(clouds, pose_vectors)
        with torch.enable_grad():
            energy = self._compute_local_energy(local_points.requires_grad_(), t).sum()
            (gradients,) = torch.autograd.grad(energy, local_points, create_graph=self.training)
        force = -(rotations * gradients.sum(2)[..., None, :]).sum(-1)
        torque = gradients.cross(local_points.detach(), -1).sum(2)
        return torch.cat([force, torque], -1)

    def compute_loss(self, batch: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        clean = batch["pose_vectors"][:, :1]
        level = self.process.get_level(self.process.sample_training_times(len(clean), generator).to(clean))
        noise = sample_normal(generator, len(clean), 1, 6).to(clean)
        noisy = POSE_SPACE.apply_tangent(clean, level.sigma[:, None, None] * noise)
        return (self._predict_noise(batch["clouds"], noisy, level.t) - noise).square().mean()

    def sample_poses(self, clouds: Tensor, initial_poses: Tensor, generator: torch.Generator) -> Tensor:
        """Return pose vectors ``(B, K, 7)``, by Langevin dynamics from `initial_poses` of the same shape."""

        def denoise(x: Tensor, current_level: NoiseLevel, next_level: NoiseLevel) -> Estimate:
            noise = self._predict_noise(clouds, x, x.new_tensor(current_level.t))
            return Estimate(POSE_SPACE.get_chart_coordinates(x) - current_level.sigma * noise, noise)

        levels = self.process.get_levels(torch.linspace(1, 0, SAMPLING_STEPS + 1))
        solver = Solver(POSE_SPACE, Langevin(), levels, is_stochastic=True, noise_scale=0.3)
        noise = sample_normal(generator, SAMPLING_STEPS + 1, *initial_poses.shape)
        return solver.sample(denoise, noise, start=initial_poses)
