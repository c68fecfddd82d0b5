"""`deftly.diffusion` without the rest of the package."""

import json
import subprocess
import sys

import numpy as np
import pytest

SCRIPT = """
import json, sys
import torch
from torch import nn
from deftly.diffusion import *

class Backbone(nn.Sequential):
    def forward(self, x, time, context):
        return super().forward(torch.cat([x[:, 0], time.expand(len(x), 2), context], 1))[:, None]

torch.manual_seed(0)
generator = torch.Generator().manual_seed(0)
backbone = Backbone(nn.Linear(5, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))
model = DiffusionModel(backbone, Euclidean(2), DiffusionConfig("flow"), length=1, context_dim=1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
for _ in range(600):  # points on a circle whose radius is the context
    angles = 2 * torch.pi * torch.rand(256, 1)
    radii = 1 + torch.rand(256, 1)
    points = torch.stack([radii * angles.cos(), radii * angles.sin()], -1)
    optimizer.zero_grad()
    model.compute_loss(points, radii - 1.5, generator).mean().backward()
    optimizer.step()
    scheduler.step()
context = torch.tensor([-0.4, 0.4]).repeat_interleave(1000)[:, None]
samples = model.sample(context, SamplingConfig("heun", 20), generator).view(2, 1000, 2)
print(json.dumps({"samples": samples.tolist(), "modules": list(sys.modules)}))
"""
LOWER_LAYERS = {"diffusion", "geometry", "registry", "options", "randomness", "constants", "errors"}


def test_exports_learn_a_conditional_distribution_without_the_data_and_policy_layers():
    result = json.loads(subprocess.run([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, check=True).stdout)
    assert {name.split(".")[1] for name in result["modules"] if name.startswith("deftly.")} <= LOWER_LAYERS
    for radius, samples in zip((1.1, 1.9), np.array(result["samples"]), strict=True):
        assert np.abs(np.linalg.norm(samples, axis=1) - radius).mean() < 0.25  # a Gaussian's would exceed 0.4
        quadrant_counts = np.bincount((samples > 0) @ [1, 2], minlength=4)
        assert quadrant_counts / len(samples) == pytest.approx([0.25] * 4, abs=0.06)
