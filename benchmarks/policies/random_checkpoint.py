"""Writes a tiny LeRobot diffusion checkpoint with random weights, for the point task. It does not need LeRobot."""

import json

import numpy as np
from safetensors.numpy import save_file

from benchmarks.policies.point_task import STATE

CHANNELS = 8
EMBED_DIM = 8
KERNEL_SIZE = 3


def write_checkpoint(directory, horizon):
    """Write a U-Net of one level, which sees one frame and predicts `horizon` actions."""
    rng = np.random.default_rng(0)
    tensors = {}

    def add_layer(name, *shape):
        weight = np.ones(shape) if len(shape) == 1 else rng.normal(0, 0.1, shape)
        tensors[f"diffusion.unet.{name}.weight"] = weight.astype("f4")
        tensors[f"diffusion.unet.{name}.bias"] = np.zeros(shape[0], "f4")

    def add_conv_block(name, input_dim):
        add_layer(f"{name}.block.0", CHANNELS, input_dim, KERNEL_SIZE)
        add_layer(f"{name}.block.1", CHANNELS)

    blocks = {"down_modules.0.0": 3, "down_modules.0.1": CHANNELS, "mid_modules.0": CHANNELS, "mid_modules.1": CHANNELS}
    for name, input_dim in blocks.items():
        add_conv_block(f"{name}.conv1", input_dim)
        add_conv_block(f"{name}.conv2", CHANNELS)
        add_layer(f"{name}.cond_encoder.1", 2 * CHANNELS, EMBED_DIM + 6)
    add_layer("down_modules.0.0.residual_conv", CHANNELS, 3, 1)
    add_conv_block("final_conv.0", CHANNELS)
    add_layer("final_conv.1", 3, CHANNELS, 1)
    add_layer("diffusion_step_encoder.1", 4 * EMBED_DIM, EMBED_DIM)
    add_layer("diffusion_step_encoder.3", EMBED_DIM, 4 * EMBED_DIM)
    for buffer in ("normalize_inputs.buffer_observation_state", "normalize_inputs.buffer_goal"):
        tensors |= {f"{buffer}.min": np.full(3, -0.5, "f4"), f"{buffer}.max": np.full(3, 0.5, "f4")}
    tensors |= {f"unnormalize_outputs.buffer_action.{end}": tensors[f"{buffer}.{end}"] for end in ("min", "max")}
    config = {
        "type": "diffusion",
        "input_features": {STATE: {"type": "STATE", "shape": [3]}, "goal": {"type": "ENV", "shape": [3]}},
        "output_features": {"action": {"type": "ACTION", "shape": [3]}},
        "normalization_mapping": dict.fromkeys(("STATE", "ENV", "ACTION"), "MIN_MAX"),
        "n_obs_steps": 1,
        "horizon": horizon,
        "n_action_steps": 2,
        "down_dims": [CHANNELS],
        "kernel_size": KERNEL_SIZE,
        "n_groups": 2,
        "diffusion_step_embed_dim": EMBED_DIM,
        "use_film_scale_modulation": True,
        "noise_scheduler_type": "DDIM",
        "num_train_timesteps": 100,
        "num_inference_steps": 2,
        "beta_schedule": "squaredcos_cap_v2",
        "beta_start": 0.0001,
        "beta_end": 0.02,
        "prediction_type": "epsilon",
        "clip_sample": True,
        "clip_sample_range": 1.0,
    }
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, directory / "model.safetensors")
    return directory
