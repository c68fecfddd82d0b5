"""Create a LeRobot checkpoint with reference outputs in golden.npz, or time one. Runs in LeRobot's environment.

diffusion_checkpoint.py make DIRECTORY CAMERA_COUNT OPTIONS_AS_JSON
diffusion_checkpoint.py time DIRECTORY REPEAT_COUNT
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from lerobot.policies.factory import make_pre_post_processors


def sample_observation(config, batch_size):
    return {
        key: torch.randint(256, (batch_size, 96, 96, 3), dtype=torch.uint8)
        if feature.type is FeatureType.VISUAL
        else torch.rand(batch_size, *feature.shape) * 512
        for key, feature in config.input_features.items()
    }


def convert_images(observation):
    """Convert uint8 images (B, H, W, C) to LeRobot's float images (B, C, H, W) in [0, 1]."""
    return {key: value.permute(0, 3, 1, 2) / 255 if value.ndim == 4 else value for key, value in observation.items()}


def create_checkpoint(directory, camera_count, overrides):
    cameras = {
        f"observation.images.c{index}": PolicyFeature(FeatureType.VISUAL, (3, 96, 96)) for index in range(camera_count)
    }
    scene_features = cameras or {"observation.environment_state": PolicyFeature(FeatureType.ENV, (3,))}
    options = {"horizon": 16, "n_action_steps": 8, "noise_scheduler_type": "DDIM", "num_inference_steps": 10}
    config = DiffusionConfig(
        input_features={"observation.state": PolicyFeature(FeatureType.STATE, (2,)), **scene_features},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        pretrained_backbone_weights=None,
        device="cpu",
        **{name: tuple(value) if isinstance(value, list) else value for name, value in (options | overrides).items()},
    )
    statistics = {
        key: {"min": torch.tensor([10.0, 20]), "max": torch.tensor([500.0, 490])}
        for key in ("observation.state", "action")
    }
    for key in cameras:
        statistics[key] = {"mean": torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), "std": torch.full((3, 1, 1), 0.25)}
    policy = DiffusionPolicy(config)
    with torch.no_grad():  # As after training, no normalization parameter or statistic keeps its initial value.
        for value in policy.state_dict().values():
            if value.ndim == 1:
                value += 0.1 * torch.rand_like(value)
    preprocess, postprocess = make_pre_post_processors(config, dataset_stats=statistics)
    for component in (policy.eval(), preprocess, postprocess):
        component.save_pretrained(directory)
    observations = [sample_observation(config, 4) for _ in range(2)]
    preprocessed = [preprocess(convert_images(observation)) for observation in observations]
    history = {key: torch.stack([step[key] for step in preprocessed], 1) for key in config.input_features}
    torch.manual_seed(1)
    noise = torch.stack([torch.randn(4, 16, 2) for _ in range(policy.diffusion.num_inference_steps + 1)])
    torch.manual_seed(1)  # LeRobot then samples the same noise, in the same order.
    actions = postprocess(policy.predict_action_chunk(history))
    inputs = {key: torch.stack([step[key] for step in observations], 1).numpy() for key in config.input_features}
    noise = noise if config.noise_scheduler_type == "DDPM" else noise[0]
    np.savez(directory / "golden.npz", **inputs, noise=noise.numpy(), action=actions.numpy())
    return {"parameters": sum(weight.numel() for weight in policy.parameters())}


def time_checkpoint(directory, repeat_count):
    policy = DiffusionPolicy.from_pretrained(directory)
    preprocess, postprocess = make_pre_post_processors(policy.config, pretrained_path=str(directory))
    observation = convert_images(sample_observation(policy.config, 1))
    durations_ms = []
    for _ in range(repeat_count + 2):
        start_time = time.perf_counter()
        policy.reset()
        postprocess(policy.select_action(preprocess(observation)))
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    return {"ms": durations_ms[2:]}


torch.manual_seed(0)
if sys.argv[1] == "make":
    print(json.dumps(create_checkpoint(Path(sys.argv[2]), int(sys.argv[3]), json.loads(sys.argv[4]))))
else:
    print(json.dumps(time_checkpoint(Path(sys.argv[2]), int(sys.argv[3]))))
