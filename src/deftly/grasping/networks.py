"""Networks on canonical clouds ``(B, N, 6)`` and pose vectors ``(B, K, 7)`` in their frames."""

import torch
from torch import Tensor, nn

from deftly.constants import get_constant
from deftly.geometry import lazy_roma as roma
from deftly.geometry.spaces import SO3, Euclidean, Product
from deftly.grasping.clouds import LENGTH_SCALE, PADDING_VALUE
from deftly.grasping.features import FEATURE_DIM, compute_grid_features
from deftly.models.layers import TimeEmbedding, build_mlp

POSE_SPACE = Product(Euclidean(3), SO3())
HIDDEN_DIM = 256
BLOCK_COUNT = 4
FLIP_QUATERNION = (0.0, 0.0, 1.0, 0.0)


def flip_grasps(pose_vectors: Tensor) -> Tensor:
    """Return the equivalent grasps with the fingers exchanged: rotated by 180° about the approach axis."""
    quaternions = pose_vectors[..., 3:]
    flip = get_constant(FLIP_QUATERNION, quaternions).expand_as(quaternions)
    return torch.cat([pose_vectors[..., :3], roma.quat_product(quaternions, flip)], -1)


def subsample_points(clouds: Tensor, count: int) -> Tensor:
    """Return the first `count` points ``(B, count, 6)``, a uniform sample. A smaller cloud's points are repeated."""
    point_counts = (clouds[:, :count, :1] < PADDING_VALUE / 2).sum(1, keepdim=True)
    return clouds.gather(1, (torch.arange(count, device=clouds.device)[:, None] % point_counts).expand(-1, -1, 6))


class GridFeatureMLP(nn.Module):
    """A residual MLP on the grid features. `positions` are in units of `LENGTH_SCALE`, and `rotations` are matrices."""

    def __init__(self, output_dim: int) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURE_DIM, HIDDEN_DIM)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(HIDDEN_DIM), build_mlp(HIDDEN_DIM, HIDDEN_DIM, HIDDEN_DIM))
            for _ in range(BLOCK_COUNT)
        )
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN_DIM), nn.Linear(HIDDEN_DIM, output_dim))

    def forward(self, clouds: Tensor, positions: Tensor, rotations: Tensor, condition: Tensor | float = 0.0) -> Tensor:
        inputs = (clouds, LENGTH_SCALE * positions, rotations)
        features = compute_grid_features(*(tensor.detach().float().cpu().contiguous().numpy() for tensor in inputs))
        hidden = self.embed(torch.from_numpy(features).to(positions.device)) + condition
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden).float()


class VelocityNetwork(nn.Module):
    """The flow's backbone. It predicts in the gripper frame, so its vector field is equivariant."""

    def __init__(self) -> None:
        super().__init__()
        self.time = TimeEmbedding(HIDDEN_DIM)
        self.around = GridFeatureMLP(6)

    def forward(self, x: Tensor, time: Tensor, clouds: Tensor) -> Tensor:
        rotations = x[..., 3:].unflatten(-1, (3, 3))
        linear, angular = self.around(clouds, x[..., :3], rotations, self.time(time)[:, None]).chunk(2, -1)
        return torch.cat([(rotations * linear[..., None, :]).sum(-1), angular], -1)


class Scorer(GridFeatureMLP):
    """Predicts the outcome of the physics test."""

    def __init__(self) -> None:
        super().__init__(2)

    def compute_logits(self, clouds: Tensor, pose_vectors: Tensor) -> Tensor:
        """Return logits ``(B, K, 2)``: no collision, even with occluded parts; and success given no collision."""
        return self(clouds, pose_vectors[..., :3], roma.unitquat_to_rotmat(pose_vectors[..., 3:]))

    @torch.no_grad()
    def predict_success(self, clouds: Tensor, pose_vectors: Tensor) -> Tensor:
        """Return the probability ``(B, K)`` of passing the physics test."""
        return self.compute_logits(clouds, pose_vectors).sigmoid().prod(-1)
