"""The U-Net's training step, against LeRobot's at equal size: batch 64, horizon 16. Requires an idle machine."""

import numpy as np

from benchmarks.common import build_parser, run_lerobot_script, write_table
from benchmarks.performance.step_timer import measure_step_time
from deftly.algorithms.config import TrainConfig
from deftly.options import apply_options

args = build_parser(__doc__, lerobot=True).parse_args()
states = np.random.default_rng(0).normal(size=(5000, 5)).cumsum(0)
episodes = [{"state": states, "action": states[:, :2]}]


def measure_deftly(width, step_count, precision):
    options = {"backbone": "unet", "width": width, "horizon": 16, "batch_size": 64, "precision": precision}
    seconds, parameter_count = measure_step_time(episodes, apply_options(TrainConfig(), options), step_count)
    return 1000 * seconds, parameter_count


def measure_lerobot(width, step_count, mode):
    result = run_lerobot_script(args.lerobot, "policy_timer.py", mode, width, step_count)
    return np.median(result["ms"]), result["parameters"]


TRAINERS = {
    "deftly, its default": (measure_deftly, "auto"),
    "LeRobot, its default float32": (measure_lerobot, "train"),
    "deftly, float32": (measure_deftly, "float32"),
    "LeRobot, under bfloat16 autocast": (measure_lerobot, "train-bfloat16"),
}
rows = []
for width, step_count, round_count in ((64, 40, 3), (256, 8, 1)):
    # A shared machine's speed drifts, so the trainers' measurements are interleaved.
    rounds = [
        [measure(width, step_count, setting) for measure, setting in TRAINERS.values()] for _ in range(round_count)
    ]
    medians = np.median(rounds, axis=0)
    for name, (step_ms, parameter_count) in zip(TRAINERS, medians, strict=True):
        rows.append((name, f"{parameter_count / 1e6:.1f}M", f"{step_ms:.0f} ms", f"{step_ms / medians[0, 0]:.1f}×"))
write_table(
    "unet_step", ["Trainer", "Parameters", "Median step", "Relative to deftly's default"], rows, lerobot=args.lerobot
)
