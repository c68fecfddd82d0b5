"""The transformer backbones attend to the encoders' tokens."""

import numpy as np
import pytest
import torch

import deftly
import scenes
from deftly.diffusion.types import Context
from deftly.models.encoders.tokens import TokenProjection
from deftly.registry import create_component
from scenes import TRAINING_OPTIONS

WIDTH = 16


@pytest.fixture(params=["transformer", "dit"])
def predict(request):
    """A backbone with random weights, as a function of the tokens ``(2, token_count, WIDTH)`` and their mask."""
    torch.manual_seed(0)
    shape = deftly.BackboneShape(length=4, input_dim=3, output_dim=3, width=WIDTH, depth=2, has_tokens=True)
    backbone = create_component("backbone", request.param).build_module(shape).requires_grad_(False)
    for parameter in backbone.parameters():  # a DiT's layers are initialized to the identity
        parameter.normal_(std=0.3)
    sample = torch.randn(2, 4, 3)
    time = torch.rand(2, 2)
    vector = torch.randn(2, WIDTH)
    return lambda tokens, mask=None: backbone(sample, time, Context(vector, tokens, mask))


def test_output_depends_on_each_token_of_its_own_example(predict):
    tokens = torch.randn(2, 5, WIDTH)
    original = predict(tokens)
    for index in range(5):
        changed = tokens.clone()
        changed[0, index] = torch.randn(WIDTH)
        differences = (predict(changed) - original).abs().amax((1, 2))
        assert differences[0] > 1e-3
        assert differences[1] == 0


def test_masking_tokens_equals_removing_them(predict):
    tokens = torch.randn(2, 5, WIDTH)
    mask = torch.tensor([[True, True, False, False, False], [False, True, False, True, True]])
    masked = predict(tokens, mask)
    for row in range(2):
        torch.testing.assert_close(masked[row], predict(tokens[:, mask[row]])[row])


def test_point_tokens_cover_a_spatially_sorted_cloud():
    tokens = torch.randn(1, 512, 8, requires_grad=True)
    projected = TokenProjection(tokens.detach(), frame_count=1, width=WIDTH, point_count=512)(tokens)
    projected[..., 0].sum().backward()
    assert tokens.grad[0].any(-1).view(8, 64).sum(1).tolist() == [8] * 8


@pytest.mark.parametrize(
    ("key", "render", "token_count"),
    [
        ("eye", lambda spot: scenes.render_image(spot, 40, 104), 21),  # a 5×13 grid, pooled with partial windows
        ("points", scenes.render_point_cloud, 64),
    ],
    ids=["image", "point_cloud"],
)
def test_transformer_learns_localization_and_exports(tmp_path, quickly, key, render, token_count):
    run = tmp_path / "run"
    sensors = {key: render}
    options = TRAINING_OPTIONS | {"width": 32, "batch_size": 16, "noise_samples": 4, "steps": 250}
    deftly.train(scenes.generate_episodes(sensors), run, **options, obs=key, backbone="transformer")
    eager = deftly.load(run, compiled=False)
    assert scenes.compute_rmse(eager, sensors) < 0.2

    history = scenes.build_history(sensors, scenes.sample_positions(3, 2))
    noise = np.random.default_rng(0).standard_normal(eager.spec.noise_shape(3), np.float32)
    exported = deftly.load(deftly.export(run, tmp_path / "policy.onnx").path)
    np.testing.assert_allclose(exported.predict(history, noise), eager.predict(history, noise), atol=1e-4)

    model = deftly.load_model(run)
    assert model.token_count == token_count
    model.sample_actions({key: torch.from_numpy(history[key])}, torch.from_numpy(noise)).sum().backward()
    assert model.observation_encoder.encoders[0].token_projection.position.grad.any()
