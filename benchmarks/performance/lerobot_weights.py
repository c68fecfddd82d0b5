"""LeRobot checkpoints with random weights, run at DDIM-10 by LeRobot and by deftly. Requires an idle machine."""

import json
import time
from functools import partial

import numpy as np
import torch

import deftly
from benchmarks.common import build_parser, load_or_compute, run_lerobot_script, write_table
from deftly.evaluation.statistics import measure_chunk_latency

parser = build_parser(__doc__, lerobot=True)
parser.add_argument("--prepare", action="store_true", help="only create and export the checkpoints")
args = parser.parse_args()
run_checkpoint_script = partial(run_lerobot_script, args.lerobot, "diffusion_checkpoint.py")


def measure_read_time(weight_count):
    """Return the milliseconds that all cores take to read `weight_count` float32 weights ten times."""
    weights = torch.ones(weight_count)
    durations = []
    for _ in range(20):
        start_time = time.perf_counter()
        weights.sum()
        durations.append(time.perf_counter() - start_time)
    return 10_000 * min(durations)


rows = []
for width, camera_count in ((64, 0), (256, 0), (512, 1)):
    checkpoint = args.out / f"lerobot-{width}"
    options = json.dumps({"down_dims": [width, 2 * width, 4 * width]})
    create_checkpoint = partial(run_checkpoint_script, "make", checkpoint, camera_count, options)
    parameter_count = load_or_compute(checkpoint.with_suffix(".json"), create_checkpoint)["parameters"]
    export_paths = {precision: args.out / f"lerobot-{width}-{precision}.onnx" for precision in ("float32", "int8")}
    for precision, path in export_paths.items():
        if not path.exists():
            deftly.export(checkpoint, path, precision=precision)
    if args.prepare:
        continue
    golden = dict(np.load(checkpoint / "golden.npz"))
    policies = {precision: deftly.load(path) for precision, path in export_paths.items()}
    observations = [{key: golden[key][0, 0] for key in policies["float32"].spec.observations}]
    lerobot_ms = np.median(run_checkpoint_script("time", checkpoint, 30 if width == 64 else 6)["ms"])
    row = [f"{parameter_count / 1e6:.1f}M", f"{lerobot_ms:,.0f} ms"]
    for precision, policy in policies.items():
        is_quantized = precision == "int8"
        deftly_ms = measure_chunk_latency(policy, observations)["p50"]
        errors = np.abs(policy.predict(golden, golden["noise"]) - golden["action"])
        row += [
            f"{deftly_ms:.1f} ms, {lerobot_ms / deftly_ms:.1f}×",
            f"{measure_read_time(parameter_count // 4 if is_quantized else parameter_count):.1f} ms",
            f"{errors.mean():.2g} / {errors.max():.2g} px" if is_quantized else f"{errors.max():.2g} px",
        ]
    rows.append(row)
if not args.prepare:
    write_table(
        "lerobot_weights",
        ["Size", "LeRobot", "float32", "Lower bound", "Max error", "int8", "Lower bound", "Mean / max error"],
        rows,
        lerobot=args.lerobot,
    )
