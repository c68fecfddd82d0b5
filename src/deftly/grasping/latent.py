"""Diffusion in the latent space of a grasp autoencoder, after GraspLDM (Barad et al. 2024)."""

import torch
from torch import Tensor, nn

from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.diffusion.model import DiffusionModel
from deftly.diffusion.solver_factory import build_solver
from deftly.geometry.rotations import decode_rotation_6d, encode_rotation_6d
from deftly.geometry.spaces import Euclidean
from deftly.grasping.clouds import LENGTH_SCALE
from deftly.grasping.networks import subsample_points
from deftly.models.backbones.mlp import ResidualMLP
from deftly.models.encoders.point_cloud import FEATURE_DIM, PointNet
from deftly.models.layers import build_mlp
from deftly.randomness import sample_normal

POINT_COUNT = 96
LATENT_DIM = 6
HIDDEN_DIM = 128
GRASPS_PER_CLOUD = 4
KL_WEIGHT = 0.003


def _build_conditional_mlp(input_dim: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(
        build_mlp(HIDDEN_DIM + input_dim, 2 * HIDDEN_DIM, HIDDEN_DIM), nn.SiLU(), nn.Linear(HIDDEN_DIM, output_dim)
    )


class _PooledPointNet(PointNet):
    def forward(self, points: Tensor) -> Tensor:
        return self.pool_tokens(super().forward(points))


class LatentGenerator(nn.Module):
    """A VAE and a latent flow that train jointly. The flow's loss does not backpropagate into the latents."""

    def __init__(self) -> None:
        super().__init__()
        self.shape = nn.Sequential(_PooledPointNet(6), nn.Linear(FEATURE_DIM, HIDDEN_DIM))
        self.encoder = _build_conditional_mlp(9, 2 * LATENT_DIM)
        self.decoder = _build_conditional_mlp(LATENT_DIM, 9)
        backbone = ResidualMLP(1, LATENT_DIM, LATENT_DIM, HIDDEN_DIM, 2)
        self.diffusion = DiffusionModel(backbone, Euclidean(LATENT_DIM), DiffusionConfig(), 1, HIDDEN_DIM)

    def _encode_clouds(self, clouds: Tensor, repeat_count: int) -> Tensor:
        points = subsample_points(clouds, POINT_COUNT)
        context = self.shape(torch.cat([points[..., :3] / LENGTH_SCALE, points[..., 3:]], -1))
        return context.float().repeat_interleave(repeat_count, 0)

    def compute_loss(self, batch: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        pose_vectors = batch["pose_vectors"][:, :GRASPS_PER_CLOUD].flatten(0, 1)
        context = self._encode_clouds(batch["clouds"], GRASPS_PER_CLOUD)
        grasps = torch.cat([pose_vectors[:, :3], encode_rotation_6d(pose_vectors[:, 3:])], -1)
        mean, log_std = self.encoder(torch.cat([context, grasps], -1)).float().chunk(2, -1)
        latents = mean + log_std.exp() * sample_normal(generator, *mean.shape).to(mean)
        reconstruction_loss = (self.decoder(torch.cat([context, latents], -1)).float() - grasps).square().mean()
        kl_loss = ((mean.square() + (2 * log_std).exp()) / 2 - log_std).mean()
        return (
            10 * (reconstruction_loss + KL_WEIGHT * kl_loss)
            + self.diffusion.compute_loss(latents.detach()[:, None], context, generator).mean()
        )

    def sample_poses(self, clouds: Tensor, initial_poses: Tensor, generator: torch.Generator) -> Tensor:
        """Return pose vectors ``(B, K, 7)``. Only the shape of `initial_poses` is used."""
        context = self._encode_clouds(clouds, initial_poses.shape[1])
        solver = build_solver(self.diffusion.config, SamplingConfig(), self.diffusion.space)
        noise = sample_normal(generator, len(context), 1, LATENT_DIM)
        latents = solver.sample(self.diffusion.build_denoiser(context), noise)
        grasps = self.decoder(torch.cat([context, latents[:, 0]], -1))
        return torch.cat([grasps[:, :3], decode_rotation_6d(grasps[:, 3:])], -1).view(initial_poses.shape)
