"""Each loss and backbone, trained on a known distribution, has the property that its paper claims."""

import pytest
import torch

from deftly.diffusion import Context, NoiseLevel, SamplingConfig
from deftly.geometry.spaces import Euclidean
from deftly.models.backbones.base import BackboneShape
from deftly.models.backbones.unet import Convolution
from deftly.models.initialization import seed_initialization
from deftly.registry import create_component
from toys import GaussianMixture, build_small_model, optimize_model

WIDTH = 32
CONTEXT = torch.zeros(1, WIDTH)
MIXTURE = GaussianMixture()


def train_model(process, sample_data=MIXTURE.sample_points, step_count=700, length=1, **options):
    model = build_small_model(Euclidean(1), process, WIDTH, length, **options)

    def compute_loss(generator):
        return model.compute_loss(sample_data(256, generator), CONTEXT.expand(256, -1), generator)

    optimize_model(model, compute_loss, step_count, 1e-2)
    return model


@torch.no_grad()
def sample_model(model, **options):
    return model.sample(CONTEXT.expand(3000, -1), SamplingConfig(**options), torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("process", "prediction"),
    [("flow", None), ("flow", "clean"), ("ddpm", None), ("ddpm-linear", "noise"), ("smld", "noise"), ("edm", None)],
)
def test_trained_model_recovers_the_mixture(process, prediction):
    options = {"sampler": "langevin", "sampling_steps": 300} if process == "smld" else {"sampling_steps": 40}
    samples = sample_model(train_model(process, prediction=prediction), **options)
    # Clean prediction gives low noise levels little weight, so the widths of its modes are less accurate.
    assert MIXTURE.compute_distance(samples) < (0.15 if prediction == "clean" else 0.08)


def test_regression_predicts_the_mean_of_the_modes():
    samples = sample_model(train_model("regression", step_count=200))
    assert samples.numpy() == pytest.approx(0.3 * -1.5 + 0.7 * 0.65, abs=0.03)


def test_one_flow_step_averages_the_modes():
    assert MIXTURE.compute_distance(sample_model(train_model("flow", step_count=200), sampling_steps=1)) > 0.3


@pytest.mark.parametrize("process", ["shortcut", "bridge"])
def test_one_step_keeps_the_modes(process):
    samples = sample_model(train_model(process, step_count=1600), sampling_steps=1)
    assert (samples < -0.6).float().mean().item() == pytest.approx(0.3, abs=0.06)
    assert ((samples > -0.9) & (samples < -0.3)).float().mean() < 0.05


def test_learned_variance_restores_the_standard_deviation_with_few_steps():
    model = train_model("iddpm", lambda count, generator: torch.randn(count, 1, 1, generator=generator), 400)
    assert sample_model(model, sampling_steps=8).std().item() == pytest.approx(1, abs=0.05)
    assert sample_model(model, sampler="ddim", eta=0.999, sampling_steps=8).std() < 0.85
    model = train_model("iddpm", lambda count, generator: torch.ones(count, 1, 1), 400)
    level = NoiseLevel(*map(float, model.process.get_level(torch.tensor(0.5))))
    assert model.build_denoiser(CONTEXT)(torch.ones(1, 1, 1), level, level).variance_weight < 0.1


def test_second_order_flow_generates_smoother_sequences():
    def sample_lines(count, generator):
        intercept, slope = torch.randn(2, count, 1, 1, generator=generator)
        return intercept + slope * torch.linspace(-1, 1, 12)[:, None]

    first_order, second_order = (sample_model(train_model(name, sample_lines, 300, 12)) for name in ("flow", "flow2"))
    assert second_order.diff(2, dim=1).abs().mean() < 0.8 * first_order.diff(2, dim=1).abs().mean()
    assert second_order.std().item() == pytest.approx(first_order.std().item(), rel=0.15)


@pytest.mark.parametrize("name", ["mlp", "unet", "transformer", "dit"])
@pytest.mark.slow
def test_backbone_uses_the_sequence_the_time_and_the_context(name):
    with seed_initialization(0):
        backbone = create_component("backbone", name).build_module(BackboneShape(5, 2, 1, width=32, depth=2))

    def compute_loss(generator):
        x, time, context = (torch.rand(32, *shape, generator=generator) - 0.5 for shape in [(5, 2), (2,), (1,)])
        # The target at each position depends on the previous position, so the backbone must mix along the sequence.
        target = x[..., :1].roll(1, 1) + time[:, None, :1] + context[:, None]
        return (backbone(2 * x, time + 0.5, Context(context * torch.linspace(-3, 3, 32))) - target).square()

    optimize_model(backbone, compute_loss, 400, 5e-3)
    assert compute_loss(torch.Generator().manual_seed(1)).mean() < 0.02  # ignoring any one input leaves 0.083


@pytest.mark.parametrize(("kernel_size", "stride"), [(5, 1), (3, 2)])
def test_unet_convolution_matches_conv1d(kernel_size, stride):
    layer = Convolution(8, 3, 4, kernel_size, stride)
    x = torch.randn(2, 8, 3)
    weight = layer.weight.unflatten(1, (kernel_size, 3)).transpose(1, 2)
    expected = torch.nn.functional.conv1d(x.mT, weight, layer.bias, stride, kernel_size // 2).mT
    assert torch.allclose(layer(x), expected, atol=1e-5)
