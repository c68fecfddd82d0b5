"""Pretrained encoders and language. Vision models are tiny ones of the real classes; the text model is the real one."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import deftly
import scenes
from deftly.errors import InputError
from deftly.hub import SENTENCE_MODEL, PretrainedModel
from deftly.models.encoders import pretrained, resnet
from scenes import TRAINING_OPTIONS

TINY_MODEL_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
INSTRUCTIONS = {
    (-1, 0): ["go left", "move to the left", "head leftwards"],
    (1, 0): ["go right", "move to the right", "head rightwards"],
    (0, 1): ["go up", "move upwards", "rise higher"],
}


@pytest.fixture(scope="module")
def sentence_model():
    try:
        return PretrainedModel.from_name(SENTENCE_MODEL)
    except InputError as error:
        pytest.skip(str(error))


def save_tiny_model(encoder, directory):
    torch.manual_seed(0)
    vision = TINY_MODEL_CONFIG | {"patch_size": 8, "image_size": 32}
    config = {
        "dinov2": lambda: transformers.Dinov2Config(**vision),
        "siglip": lambda: transformers.SiglipConfig(vision_config=vision, text_config=TINY_MODEL_CONFIG),
        "smolvlm": lambda: transformers.Idefics3Config(
            vision_config=vision,
            text_config=TINY_MODEL_CONFIG | {"model_type": "llama", "vocab_size": 31000},
            pad_token_id=0,
        ),
    }[encoder]()
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    return f"{encoder}:{directory}"


def create_episodes(observation):
    pairs = [(direction, text) for direction, texts in INSTRUCTIONS.items() for text in texts] * 4
    return [
        {key: np.stack([value] * 3) for key, value in observation.items()}
        | {"action": np.float32([direction] * 3), "task": text}
        for direction, text in pairs
    ]


@pytest.mark.parametrize("encoder", ["dinov2", "siglip"])
@pytest.mark.slow
def test_frozen_features_are_computed_once_and_localize_the_spot(tmp_path, monkeypatch, quickly, encoder):
    options = TRAINING_OPTIONS | {
        "obs": "eye",
        "encoders": save_tiny_model(encoder, tmp_path / "model"),
        "image_size": 40,
    }
    batch_sizes = []
    forward = pretrained.PatchTokens.forward
    monkeypatch.setattr(
        pretrained.PatchTokens, "forward", lambda self, x: batch_sizes.append(len(x)) or forward(self, x)
    )
    data = deftly.convert(
        scenes.generate_episodes({"eye": scenes.render_image}), tmp_path / "data", rate=10, lossless=True
    )
    deftly.train(data, tmp_path / "run", **options, steps=300)
    deftly.train(data, tmp_path / "again", **options, steps=2)
    assert sum(batch_sizes) == data.frames
    assert scenes.compute_rmse(deftly.load(tmp_path / "run"), {"eye": scenes.render_image}) < 0.3
    (tmp_path / "model/model.safetensors").write_bytes(b"other")
    pretrained.load_pretrained.cache_clear()
    with pytest.raises(InputError, match="have changed"):
        deftly.load(tmp_path / "run")


def test_resnet_matches_transformers_and_trains_from_a_checkpoint(tmp_path, quickly):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    reference = transformers.ResNetModel(config).eval()
    weights = {}
    for name, value in reference.state_dict().items():
        name = re.sub(r"encoder.stages.(\d).layers", lambda match: f"layer{int(match[1]) + 1}", name)
        name = name.replace("embedder.embedder", "layer.0").replace("shortcut.convolution", "downsample.0")
        name = name.replace("shortcut.normalization", "downsample.1").replace("normalization", "bn")
        name = re.sub(r"layer\.(\d)\.(conv|bn)\w*", lambda match: f"{match[2]}{int(match[1]) + 1}", name)
        weights[name] = value.add_(0.1 * torch.rand(value.shape)) if "running" in name else value
    trunk = resnet.Trunk(3, resnet.FrozenBatchNorm)
    images = torch.randn(2, 3, 64, 48)
    trunk.load_state_dict({name: weights[name] for name in trunk.state_dict()})
    assert trunk(images).std() > 0.1
    torch.testing.assert_close(trunk(images), reference(images).last_hidden_state, rtol=1e-3, atol=1e-3)

    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    options = TRAINING_OPTIONS | {
        "obs": "eye",
        "encoders": f"resnet18-pretrained:{tmp_path}",
        "batch_size": 4,
        "steps": 2,
    }
    deftly.train(scenes.generate_episodes({"eye": scenes.render_image}, 4), tmp_path / "run", **options)
    trained = safetensors.torch.load_file(tmp_path / "run/weights.safetensors")
    first = next(value for name, value in trained.items() if name.endswith("trunk.conv1.weight"))
    assert 0 < (first - weights["conv1.weight"]).abs().max() < 0.01


def test_policy_follows_paraphrases_and_guidance_sharpens_it(tmp_path, sentence_model, quickly):
    options = TRAINING_OPTIONS | {"obs": ["state", "task"], "condition_dropout": 0.2, "steps": 300}
    deftly.train(create_episodes({"state": np.zeros(2, np.float32)}), tmp_path, **options)
    policy = deftly.load(tmp_path, seed=0)
    for text, direction in {"travel left": (-1, 0), "to the right, please": (1, 0), "climb up": (0, 1)}.items():
        policy.reset()
        np.testing.assert_allclose(policy.act({"state": [0, 0], "task": text}), direction, atol=0.3)
    history = {"state": np.zeros((300, 2, 2)), "task": "go left"}
    unconditional, guided = (
        deftly.load(tmp_path, compiled=False, seed=0, guidance=scale).predict(history) for scale in (0, 1.5)
    )
    assert 0.15 < (unconditional[:, 0, 0] < -0.4).mean() < 0.55
    assert (guided[:, 0, 0] < -0.4).all()
    with pytest.raises(InputError, match="instruction is empty"):
        policy.act({"state": [0, 0], "task": " "})


@pytest.mark.parametrize("backbone", ["transformer", "dit"])
@pytest.mark.slow
def test_guidance_removes_the_instruction_and_keeps_the_tokens(tmp_path, sentence_model, quickly, backbone):
    """The image determines the first action dimension, and the instruction the second."""
    signs = {"go up": 1, "go down": -1}
    data = [
        {"eye": np.stack([scenes.render_image((x, 0))] * 2), "action": np.float32([[x, y]] * 2), "task": text}
        for x in (-1, 1)
        for text, y in signs.items()
    ]
    options = TRAINING_OPTIONS | {"width": 32, "batch_size": 16, "steps": 200, "sampling_steps": 4}
    deftly.train(data, tmp_path, **options, backbone=backbone, obs=["eye", "task"], condition_dropout=0.3)
    assert deftly.load_model(tmp_path).token_count > 0
    history = {"eye": np.tile(scenes.render_image((1, 0)), (100, 2, 1, 1, 1)), "task": "go down"}
    unconditional, guided = (deftly.load(tmp_path, seed=0, guidance=scale).predict(history)[:, 0] for scale in (0, 1.5))
    assert 0.25 < (unconditional[:, 1] < 0).mean() < 0.75
    assert (guided[:, 1] < -0.5).mean() > 0.9
    assert (unconditional[:, 0] > 0.5).mean() > 0.9
    assert (guided[:, 0] > 0.5).mean() > 0.9


def test_vla_recipe_encodes_the_instruction_with_the_vision_language_model(tmp_path, sentence_model, quickly):
    encoder = save_tiny_model("smolvlm", tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(sentence_model.get_directory()).save_pretrained(tmp_path / "model")
    observation = {"observation.image": scenes.render_image((0, 0))}
    deftly.train(
        create_episodes(observation),
        tmp_path / "run",
        recipe="vla",
        **TRAINING_OPTIONS,
        encoders=encoder,
        image_size=32,
        steps=200,
    )
    policy = deftly.load(tmp_path / "run", seed=0)
    for direction, texts in INSTRUCTIONS.items():
        policy.reset()
        np.testing.assert_allclose(policy.act(observation | {"task": texts[0]}), direction, atol=0.3)
