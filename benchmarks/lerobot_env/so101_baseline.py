"""Train a LeRobot policy for a given time, or evaluate it on the simulated SO-101. Runs in LeRobot's environment.

so101_baseline.py train {act,diffusion} DATASET OUT RESNET_WEIGHTS SECONDS ...
so101_baseline.py eval CHECKPOINT PYTHON ENV SEED EPISODE_COUNT
"""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from simulator_client import CAMERAS, SimulatorClient

BATCH_SIZE = 20
DIFFUSION_OPTIONS = ["--policy.noise_scheduler_type=DDIM", "--policy.num_inference_steps=10"]
DIFFUSION_OPTIONS += ["--policy.scheduler_warmup_steps=20"]  # the default 500 outlasts the whole training time


def train_policy(policy_type, dataset, out, resnet_weights, *durations):
    """Run lerobot-train with its defaults, and save a checkpoint after each duration. Return their step counts."""
    from lerobot.scripts import lerobot_train

    deadlines = list(map(float, durations))
    steps = []
    start_time = time.monotonic()
    update_policy = lerobot_train.update_policy

    def update_until_done(*arguments, **keywords):
        if not deadlines:
            raise StopIteration
        return update_policy(*arguments, **keywords)

    def is_checkpoint_due(step, *_):
        if is_due := time.monotonic() - start_time > deadlines[0]:
            deadlines.pop(0)
            steps.append(step)
        return is_due

    sys.argv[1:] = [f"--policy.type={policy_type}", "--policy.device=cpu", "--policy.push_to_hub=false"]
    sys.argv += ["--dataset.repo_id=local/so101", f"--dataset.root={dataset}", f"--output_dir={out}"]
    sys.argv += ["--dataset.video_backend=pyav", "--num_workers=0", *DIFFUSION_OPTIONS * (policy_type == "diffusion")]
    sys.argv += ["--trackio.enable=false"]
    weights = safetensors.torch.load_file(resnet_weights)
    with (
        mock.patch("torchvision.models.ResNet18_Weights.get_state_dict", lambda *_, **__: weights),
        mock.patch.object(lerobot_train, "update_policy", update_until_done),
        mock.patch.object(lerobot_train, "should_save_checkpoint", is_checkpoint_due),
    ):
        try:
            lerobot_train.main()
        except StopIteration:
            return [
                {"steps": step, "path": str(Path(out, f"checkpoints/{step:06d}/pretrained_model"))} for step in steps
            ]


def build_batch(replies):
    batch = {"observation.state": torch.from_numpy(np.stack([reply["state"] for reply in replies]))}
    for name in CAMERAS:
        images = torch.from_numpy(np.stack([reply[name] for reply in replies]))
        batch[f"observation.images.{name}"] = images.permute(0, 3, 1, 2) / 255
    return batch


@torch.no_grad()
def evaluate_policy(checkpoint, python, env, seed, episode_count):
    config = PreTrainedConfig.from_pretrained(checkpoint)
    config.pretrained_backbone_weights = None  # the checkpoint replaces them
    policy = get_policy_class(config.type).from_pretrained(checkpoint, config=config).eval()
    preprocess, postprocess = make_pre_post_processors(config, checkpoint)
    simulator = SimulatorClient(python, env, seed)
    torch.manual_seed(0)
    success_count = 0
    for episodes in np.split(np.arange(int(episode_count)), range(BATCH_SIZE, int(episode_count), BATCH_SIZE)):
        policy.reset()
        replies = [simulator.send_request(slot, episode=int(episode)) for slot, episode in enumerate(episodes)]
        step = 0
        while not all(reply["done"] for reply in replies):
            actions = postprocess(policy.select_action(preprocess(build_batch(replies))))
            step += 1
            render = -step % config.n_action_steps < config.n_obs_steps  # no other frame is read
            for slot, reply in enumerate(replies):
                if not reply["done"]:
                    reply.update(simulator.send_request(slot, render, action=actions[slot].tolist()))
        success_count += sum(bool(reply["success"]) for reply in replies)
    return {"successes": success_count, "episodes": int(episode_count)}


if __name__ == "__main__":
    print(json.dumps({"train": train_policy, "eval": evaluate_policy}[sys.argv[1]](*sys.argv[2:])))
