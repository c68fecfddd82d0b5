"""Each guidance method, targeting the rarer mode of a small bimodal flow model, against unguided sampling."""

import torch

from benchmarks.common import format_rate, write_table
from deftly.diffusion import guides
from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.diffusion.model import DiffusionModel
from deftly.diffusion.solver_factory import build_solver
from deftly.geometry.spaces import Euclidean
from deftly.models.backbones.mlp import ResidualMLP

HORIZON = 8
WIDTH = 32
SAMPLE_COUNT = 2000
RARE_MODE = torch.linspace(0.5, 1.5, HORIZON)[:, None]
torch.manual_seed(0)
generator = torch.Generator().manual_seed(0)


def build_condition(value, batch_size=SAMPLE_COUNT):
    return torch.full((batch_size, 1), value) * torch.linspace(-1, 1, WIDTH)


# A chunk is RARE_MODE or its negative. RARE_MODE has probability 0.2 under condition 1, and 0.6 under condition -1.
model = DiffusionModel(
    ResidualMLP(HORIZON, 1, 1, WIDTH, 2), Euclidean(1), DiffusionConfig(condition_dropout=0.2), HORIZON, WIDTH
)
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2000)
conditions = torch.cat([build_condition(1.0, 128), build_condition(-1.0, 128)])
for _ in range(2000):
    signs = torch.where(torch.rand(256) < torch.tensor([0.2, 0.6]).repeat_interleave(128), 1.0, -1.0)
    batch = signs[:, None, None] * RARE_MODE + 0.05 * torch.randn(256, HORIZON, 1)
    optimizer.zero_grad()
    model.compute_loss(batch, conditions, generator).mean().backward()
    optimizer.step()
    scheduler.step()

solver = build_solver(model.config, SamplingConfig("ddpm", 32), model.space)
noise = torch.randn(33, SAMPLE_COUNT, HORIZON, 1)
base_denoiser = model.build_denoiser(build_condition(1.0))
second_denoiser = model.build_denoiser(build_condition(-1.0))


def compute_rare_mode_log_probability(noisy_chunks, level):
    """The exact classifier of noisy chunks."""
    variance = level.sigma**2 + (0.05 * level.alpha) ** 2
    log_likelihood_ratio = 2 * level.alpha * (noisy_chunks * RARE_MODE).sum((1, 2)) / variance
    return torch.nn.functional.logsigmoid(log_likelihood_ratio + torch.tensor(0.2).logit())


def compute_cost(chunks):
    return (chunks - RARE_MODE).square().mean((1, 2))


METHODS = {
    "None": (base_denoiser, None),
    "Classifier": (guides.apply_classifier_guidance(base_denoiser, compute_rare_mode_log_probability), None),
    "Cost": (guides.apply_cost_guidance(base_denoiser, compute_cost, scale=2), None),
    "Inpainting the last two of eight values": (
        base_denoiser,
        guides.build_inpainting_constraint(RARE_MODE, RARE_MODE > 1.3, noise[0]),
    ),
    "Composed equally with a second model that gives it 60%": (
        guides.compose_denoisers([base_denoiser, second_denoiser], [0.5, 0.5]),
        None,
    ),
    "The second model alone": (second_denoiser, None),
    "The second model, classifier-free guidance 3": (model.build_denoiser(build_condition(-1.0), guidance=3), None),
}
rows = []
for name, (denoiser, constraint) in METHODS.items():
    with torch.no_grad():
        chunks = solver.sample(denoiser, noise, constraint)
    mode_counts = [((chunks - sign * RARE_MODE).abs().amax((1, 2)) < 0.4).sum().item() for sign in (1, -1)]
    rows.append((name, format_rate(mode_counts[0], SAMPLE_COUNT), f"{1 - sum(mode_counts) / SAMPLE_COUNT:.1%}"))
write_table("guidance", ["Guidance", "In the rare mode", "In neither"], rows)
