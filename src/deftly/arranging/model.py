"""The diffusion model of object poses, conditioned on the structure and on each object's size and role."""

import numpy as np
import torch
from torch import Tensor, nn

from deftly.arranging.instruction_templates import INSTRUCTION_CLASSES
from deftly.arranging.structures import ROLES, STRUCTURES
from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.diffusion.model import DiffusionModel
from deftly.diffusion.solver_factory import build_solver
from deftly.geometry.spaces import Euclidean
from deftly.models.layers import TimeEmbedding, build_mlp
from deftly.specs import Array

RUN_KIND = "arranger"
DIFFUSION_CONFIG = DiffusionConfig(prediction="clean")
HIDDEN_DIM = 64
LAYER_COUNT = 3
OBJECT_FEATURE_DIM = len(STRUCTURES) + len(ROLES) + 8
TEXT_FEATURE_DIM = 384 + 1024
"""A sentence embedding, followed by a hashed bag of words."""


def compute_object_features(structure: str, sizes: Array, roles: Array) -> tuple[Array, Array]:
    """Compute the network's conditioning for a set of objects.

    Lengths are relative to the size of the whole structure, and an object's index is relative to the object count,
    so that the model generalizes to other counts.

    Args:
        structure: One of `STRUCTURES`.
        sizes: ``(N, 2)``, in meters.
        roles: ``(N,)``: indices into `ROLES`, or -1.

    Returns:
        The features ``(N, OBJECT_FEATURE_DIM)``, and the scale ``(3,)`` from the network's poses to meters and radians.
    """
    count = len(sizes)
    widths = np.linalg.norm(sizes, axis=1) if structure == "circle" else sizes[:, 0]
    padded_widths = widths + 0.03
    if structure == "circle":
        length_scale = ((widths + np.roll(widths, 1)).max() / 2 + 0.03) / (2 * np.sin(np.pi / count))
    else:
        length_scale = padded_widths.sum() / 3
    angles = 2 * np.pi * np.arange(count) / count
    row_positions = np.cumsum(padded_widths) - padded_widths / 2
    features = np.c_[
        np.eye(len(STRUCTURES))[[STRUCTURES.index(structure)] * count],
        np.eye(len(ROLES))[roles] * (roles >= 0)[:, None],
        sizes / length_scale,
        np.cos(angles),
        np.sin(angles),
        3 * row_positions / padded_widths.sum() - 1.5,
        np.tile([0.1 / length_scale, 0.03 * count / length_scale], (count, 1)),
        np.arange(count) == 0,
    ]
    return features.astype(np.float32), np.array([length_scale, length_scale, 1.0])


class SetTransformer(nn.Module):
    """Self-attention over object poses ``(B, N, 3)``, with a context ``(B, N, OBJECT_FEATURE_DIM)`` per object."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = build_mlp(3 + OBJECT_FEATURE_DIM, 2 * HIDDEN_DIM, HIDDEN_DIM)
        self.time = TimeEmbedding(HIDDEN_DIM)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(HIDDEN_DIM, 4, 2 * HIDDEN_DIM, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYER_COUNT)
        )
        self.head = nn.Linear(HIDDEN_DIM, 3)

    def forward(self, poses: Tensor, time: Tensor, context: Tensor) -> Tensor:
        hidden = self.embed(torch.cat([poses, context], -1)) + self.time(time)[:, None]
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


class ArrangerModel(nn.Module):
    reader: Tensor
    """``(TEXT_FEATURE_DIM, len(INSTRUCTION_CLASSES))``: the weights of the linear instruction classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.diffusion = DiffusionModel(SetTransformer(), Euclidean(3), DIFFUSION_CONFIG, 0, OBJECT_FEATURE_DIM)
        self.solver = build_solver(DIFFUSION_CONFIG, SamplingConfig("euler", 8), self.diffusion.space)
        self.register_buffer("reader", torch.zeros(TEXT_FEATURE_DIM, len(INSTRUCTION_CLASSES)))

    def compute_loss(self, batch: dict[str, Tensor], generator: torch.Generator) -> Tensor:
        return self.diffusion.compute_loss(batch["poses"], batch["features"], generator).mean()
