"""timm's models as encoders, with random weights that are saved as the hub stores them."""

import json

import pytest
import safetensors.torch
import torch

import deftly
import scenes
from deftly.errors import InputError

EPISODES = scenes.generate_episodes({"image": scenes.render_image}, 8)


def save_timm_model(architecture, directory):
    import timm

    model = timm.create_model(architecture)
    directory.mkdir()
    safetensors.torch.save_model(model, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"architecture": architecture}))
    return model.state_dict()


@pytest.mark.parametrize(
    ("architecture", "weight_name"),
    [("test_resnet", "conv1.0.weight"), pytest.param("test_vit", "patch_embed.proj.weight", marks=pytest.mark.slow)],
)
def test_fine_tuning_keeps_the_pretrained_weights_and_statistics(architecture, weight_name, tmp_path, quickly):
    weights = save_timm_model(architecture, tmp_path / "model")
    options = scenes.TRAINING_OPTIONS | {"batch_size": 4, "steps": 10}
    deftly.train(EPISODES, tmp_path / "run", **options, encoders=f"timm:{tmp_path / 'model'}")
    (tmp_path / "model/model.safetensors").unlink()  # the run holds all that it needs
    trained = deftly.load_model(tmp_path / "run").state_dict()
    (name,) = (key for key in trained if key.endswith(f"model.{weight_name}"))
    assert 0 < (trained[name] - weights[weight_name]).abs().max() < 10 * 1.5e-5
    assert all(torch.equal(value, torch.zeros_like(value)) for key, value in trained.items() if "running_mean" in key)


@pytest.mark.parametrize(
    ("config", "message"), [({}, "not a timm model"), ({"architecture": "hf-hub:a/b"}, "no model")]
)
def test_model_that_timm_does_not_have_is_rejected(config, message, tmp_path):
    safetensors.torch.save_file({}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        deftly.build_model(EPISODES, encoders=f"timm:{tmp_path}")
