"""Time LeRobot's loader on random training windows, and print JSON. Runs in LeRobot's environment.

loader_timer.py DATASET CAMERA_KEY FRAME_RATE SECONDS
"""

import json
import os
import sys
import time

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root, camera = sys.argv[1:3]
rate, seconds = map(float, sys.argv[3:])
offsets = {camera: [-1 / rate, 0], "observation.state": [-1 / rate, 0], "action": [step / rate for step in range(16)]}
dataset = LeRobotDataset("local/data", root=root, delta_timestamps=offsets, video_backend="pyav", return_uint8=True)
sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**7)
batches = iter(torch.utils.data.DataLoader(dataset, 16, sampler=sampler, num_workers=len(os.sched_getaffinity(0))))
for _ in range(8):  # Exclude the workers' start-up and their prefetched batches.
    next(batches)
window_count = 0
start_time = time.perf_counter()
while time.perf_counter() - start_time < seconds:
    window_count += len(next(batches)["action"])
print(json.dumps({"rate": window_count / (time.perf_counter() - start_time)}))
