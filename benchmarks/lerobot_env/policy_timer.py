"""Time LeRobot's diffusion policy on Push-T's state or images, and print JSON. Runs in LeRobot's environment.

policy_timer.py {act,act-image,train,train-bfloat16} WIDTH REPEAT_COUNT [DEVICE]
"""

import json
import sys
import time

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy

mode = sys.argv[1]
width, repeat_count = map(int, sys.argv[2:4])
device = [*sys.argv[4:], "cpu"][0]
if mode == "act-image":
    scene_features = {"observation.image": PolicyFeature(FeatureType.VISUAL, (3, 96, 96))}
else:
    scene_features = {"observation.environment_state": PolicyFeature(FeatureType.ENV, (3,))}
config = DiffusionConfig(
    input_features={"observation.state": PolicyFeature(FeatureType.STATE, (2,)), **scene_features},
    pretrained_backbone_weights=None,
    output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
    horizon=16,
    n_action_steps=8,
    down_dims=(width, 2 * width, 4 * width),
    noise_scheduler_type="DDIM",
    num_inference_steps=10,
    device=device,
)
policy = DiffusionPolicy(config).to(device)


def sample_chunk():
    policy.reset()
    policy.select_action({key: torch.rand(1, *feature.shape) for key, feature in config.input_features.items()})


def train_batch():
    """Run lerobot-train's update, without its data loading and preprocessing."""
    with torch.autocast(device, torch.bfloat16, enabled=mode == "train-bfloat16"):
        loss, _ = policy(batch)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 10.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()  # as lerobot-train does


if mode.startswith("act"):
    policy.eval()
    run_step = sample_chunk
else:
    optimizer = config.get_optimizer_preset().build(policy.get_optim_params())
    batch = {key: torch.rand(64, 2, *feature.shape) for key, feature in config.input_features.items()}
    batch |= {"action": torch.rand(64, 16, 2), "action_is_pad": torch.zeros(64, 16, dtype=torch.bool)}
    batch = {key: tensor.to(device) for key, tensor in batch.items()}
    run_step = train_batch

durations_ms = []
for _ in range(repeat_count + 3):
    start_time = time.perf_counter()
    run_step()
    durations_ms.append(1000 * (time.perf_counter() - start_time))
print(json.dumps({"ms": durations_ms[3:], "parameters": sum(weight.numel() for weight in policy.parameters())}))
