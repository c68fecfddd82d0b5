"""Training on this machine's GPU: the default camera job, and LeRobot's U-Net beside LeRobot if --lerobot is given."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import deftly
from benchmarks.common import build_parser, print_table, run_lerobot_script
from benchmarks.so101.runs import collect_demonstrations
from deftly.devices import get_accelerator

PROFILED_STEPS = range(200, 250)


class UtilizationProbe(deftly.Callback):
    """Measures the time that kernels run in each of `PROFILED_STEPS`."""

    def on_step_start(self, trainer):
        if trainer.step == PROFILED_STEPS.start:
            self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profiler.start()
        elif trainer.step == PROFILED_STEPS.stop:
            torch.accelerator.synchronize()
            self.profiler.stop()
            kernel_microseconds = sum(event.self_device_time_total for event in self.profiler.key_averages())
            self.kernel_seconds = kernel_microseconds / 1e6 / len(PROFILED_STEPS)

    def on_train_end(self, trainer):
        steps, times = np.array([(row["step"], row["wall_time"]) for row in trainer.progress.history]).T
        self.step_seconds = np.median(np.diff(times) / np.diff(steps))


def measure_training(name, data, **options):
    probe = UtilizationProbe()
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        deftly.train(data, directory, callbacks=[probe], **options)
    seconds = time.perf_counter() - start_time
    return name, f"{seconds:.0f} s", f"{1 / probe.step_seconds:.0f}", f"{probe.kernel_seconds / probe.step_seconds:.0%}"


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--lerobot", type=Path, help="a virtual environment with LeRobot 0.7")
    args = parser.parse_args()
    if get_accelerator() != "cuda":
        sys.exit("No CUDA GPU is available.")
    states = np.random.default_rng(0).normal(size=(5000, 5)).cumsum(0)
    unet_options = {"backbone": "unet", "width": 256, "horizon": 16, "batch_size": 64, "steps": 1000}
    rows = [
        measure_training("The default camera job", collect_demonstrations(args.out, "pick-place")),
        measure_training("LeRobot's U-Net, batch 64", [{"state": states, "action": states[:, :2]}], **unet_options),
    ]
    for mode in ("train", "train-bfloat16") if args.lerobot else ():
        step_ms = np.median(run_lerobot_script(args.lerobot, "policy_timer.py", mode, 256, 200, "cuda")["ms"])
        rows.append((f"The same in LeRobot ({mode})", "", f"{1000 / step_ms:.0f}", ""))
    print_table([torch.cuda.get_device_name(), "Whole call", "Steps per second", "GPU busy"], rows)
