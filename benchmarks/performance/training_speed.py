"""The default camera job's step, a short `train` and `export`, interleaved with those of an earlier checkout."""

import json
import os
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import DEFTLY_COMMAND, build_parser, run_timed, write_table
from benchmarks.so101.runs import collect_demonstrations

STEP_PROGRAM = """
import json, sys
from torch.utils.flop_counter import FlopCounterMode
from benchmarks.performance.step_timer import measure_step_time
from deftly.algorithms.config import TrainConfig

seconds, _ = measure_step_time(sys.argv[1], TrainConfig(), 60)
with FlopCounterMode(display=False) as counter:
    measure_step_time(sys.argv[1], TrainConfig(), 7)
print(json.dumps([seconds, counter.get_total_flops() / 10]))
"""

parser = build_parser(__doc__, "baseline", "zarr")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
data = collect_demonstrations(args.out, "pick-place")


def measure_checkout(root):
    os.environ["PYTHONPATH"] = os.pathsep.join(str(root / name) for name in ("src", "packages/runtime/src"))
    step_seconds, flops = json.loads(run_timed([sys.executable, "-c", STEP_PROGRAM, data])[0])
    matrix = torch.randn(1024, 1024)
    peak_flops = 2 * len(matrix) ** 3 / np.median(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=30))
    with tempfile.TemporaryDirectory() as run:
        train_seconds = run_timed([*DEFTLY_COMMAND, "train", args.zarr, "--out", run, "--steps", 200])[1]
        export_seconds = run_timed([*DEFTLY_COMMAND, "export", run, "--out", Path(run, "policy.onnx")])[1]
    return 32 / step_seconds, 100 * flops / step_seconds / peak_flops, train_seconds, export_seconds


roots = (args.baseline, Path(__file__).parents[2])
results = np.median([list(map(measure_checkout, roots)) for _ in range(args.rounds)], 0)
labels = ["Camera examples per second", "Of the matrix throughput, in %", "`train --steps 200`, in s", "`export`, in s"]
rows = [
    (label, f"{old:.1f}", f"{new:.1f}", f"{new / old:.2f}") for label, old, new in zip(labels, *results, strict=True)
]
write_table("training_speed", ["", "Baseline", "This checkout", "Ratio"], rows)
