"""A diffusion prior over splines, after Motion Planning Diffusion (Carvalho et al. 2023).

It generates the offsets of the inner control points from a straight line, so the endpoints are exact by construction.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.diffusion.guides import project_estimate
from deftly.diffusion.model import DiffusionModel
from deftly.diffusion.solver_factory import build_solver
from deftly.diffusion.types import NoiseLevel
from deftly.geometry.spaces import Euclidean
from deftly.models.backbones.mlp import ResidualMLP
from deftly.models.initialization import seed_initialization
from deftly.models.layers import build_mlp
from deftly.planning.features import CONTROL_POINT_COUNT
from deftly.planning.robot import Robot
from deftly.randomness import sample_normal
from deftly.specs import Array

RUN_KIND = "planner"
WIDTH = 192
DEPTH = 3
SAMPLING_STEPS = 4
NOISE_SAMPLE_COUNT = 2
"""Noise samples per training example."""
FEATURE_NOISE_STD = 0.1
MAX_GUIDANCE_TIME = 0.6
"""Guidance applies at diffusion times up to this, where 0 is data."""


@dataclass(frozen=True)
class PriorConfig:
    """With the weights, it defines a prior. The field names are keys of run.json."""

    joints: tuple[str, ...]
    """The names of the arm's joints."""
    signature: tuple[float, ...]
    """From `compute_signature`."""
    features: int
    """The length of the feature vector."""

    def is_compatible(self, robot: Robot) -> bool:
        return len(robot.names) == len(self.joints) and np.allclose(
            compute_signature(robot), self.signature, atol=0.005
        )


def compute_signature(robot: Robot) -> tuple[float, ...]:
    """Return the last body's poses in three fixed configurations, flattened. They identify the arm's kinematics."""
    configurations = np.sin(np.outer([1, 2, 3], range(1, len(robot.names) + 1)))
    return tuple(robot.compute_body_poses(configurations)[:, -1, :3].round(5).ravel().tolist())


class Prior(nn.Module):
    scale: Tensor
    """``(C - 2, n)``: the RMS offset of each inner control point in the training data."""

    def __init__(self, config: PriorConfig, seed: int = 0) -> None:
        super().__init__()
        joint_count = len(config.joints)
        horizon = CONTROL_POINT_COUNT - 2
        diffusion_config = DiffusionConfig(prediction="clean")
        with seed_initialization(seed):
            self.encoder = nn.Sequential(
                build_mlp(config.features, 2 * WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH)
            )
            backbone = ResidualMLP(horizon, joint_count, joint_count, WIDTH, DEPTH)
        self.diffusion = DiffusionModel(backbone, Euclidean(joint_count), diffusion_config, horizon, WIDTH)
        self.solver = build_solver(diffusion_config, SamplingConfig("euler", SAMPLING_STEPS), self.diffusion.space)
        self.register_buffer("scale", torch.ones(horizon, joint_count))

    def compute_loss(self, batch: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        feature_noise = sample_normal(generator, *batch["features"].shape).to(self.scale)
        features = batch["features"] + FEATURE_NOISE_STD * feature_noise
        clean = (batch["offsets"] / self.scale).repeat(NOISE_SAMPLE_COUNT, 1, 1)
        context = self.encoder(features).repeat(NOISE_SAMPLE_COUNT, 1)
        # The square root makes the estimate seek the nearest mode around an obstacle, and not the mean of several.
        return (self.diffusion.compute_loss(clean, context, generator).mean(1) + 1e-3).sqrt().mean()

    @torch.inference_mode()
    def sample_splines(
        self, features: Array, line: Array, noise: Array, guide: Callable[[Array], Array] | None = None
    ) -> Array:
        """Denoise `noise` ``(S, C - 2, n)`` to control points ``(S, C, n)``.

        Args:
            features: From `compute_features`.
            line: ``(C, n)`` control points of the straight line between the endpoints.
            guide: Maps the estimated control points to corrected ones, at times up to `MAX_GUIDANCE_TIME`.
        """
        scale = self.scale.numpy()

        def decode_offsets(clean: Tensor) -> Array:
            control_points = np.tile(line, (len(clean), 1, 1))
            control_points[:, 1:-1] += clean.numpy() * scale
            return control_points

        def correct_estimate(clean: Tensor, level: NoiseLevel) -> Tensor:
            if guide is None or level.t > MAX_GUIDANCE_TIME:
                return clean
            return torch.from_numpy((guide(decode_offsets(clean)) - line)[:, 1:-1] / scale).float()

        context = self.encoder(torch.from_numpy(features)[None])
        denoiser = project_estimate(self.diffusion.build_denoiser(context), correct_estimate)
        return decode_offsets(self.solver.sample(denoiser, torch.from_numpy(noise).float()))
