"""Time per chunk of a Push-T run, and start-up time of `--help`, against LeRobot. Requires an idle machine."""

import json
import time

import numpy as np

import deftly
from benchmarks.common import DEFTLY_COMMAND, build_parser, run_lerobot_script, run_timed, write_table
from deftly.evaluation.statistics import measure_chunk_latency

args = build_parser(__doc__, "run", lerobot=True).parse_args()
observations = [{"state": state} for state in np.random.default_rng(0).uniform(0, [512, 512, 512, 512, 6], (999, 5))]
sampling_steps = deftly.configure(args.run)["sampling_steps"]
parameter_count = json.loads((args.run / "metrics.json").read_text())["parameters"]

compiled_latency = measure_chunk_latency(deftly.load(args.run), observations, chunks=5000, seconds=30)
eager_latency = measure_chunk_latency(deftly.load(args.run, compiled=False), observations, chunks=5000, seconds=30)
lerobot_result = run_lerobot_script(args.lerobot, "policy_timer.py", "act", 256, 40)
lerobot_latency = {f"p{percentile}": np.percentile(lerobot_result["ms"], percentile) for percentile in (50, 99)}
latencies = {
    f"deftly, compiled: {parameter_count / 1e6:.2f}M MLP, {sampling_steps} steps": compiled_latency,
    "deftly, eager: the same": eager_latency,
    f"LeRobot: {lerobot_result['parameters'] / 1e6:.0f}M U-Net, DDIM-10": lerobot_latency,
}
rows = [
    (name, f"{latency['p50']:.3f} ms", f"{latency['p99']:.3f} ms", f"{latency['p50'] / compiled_latency['p50']:,.1f}×")
    for name, latency in latencies.items()
]
write_table("latency", ["Policy", "p50", "p99", "p50 relative to compiled"], rows, lerobot=args.lerobot)

# Each sampling step reads every weight once, so streaming the weights from cache is a lower bound for one core.
weights = np.ones(parameter_count, np.float32)
read_times_ms = []
for _ in range(2000):
    start_time = time.perf_counter()
    weights @ weights
    read_times_ms.append(1000 * (time.perf_counter() - start_time))
print(f"Reading the weights {sampling_steps} times takes {sampling_steps * np.median(read_times_ms):.3f} ms.\n")

commands = {
    "deftly": DEFTLY_COMMAND,
    "deftly train": [*DEFTLY_COMMAND, "train"],
    "lerobot-train": [args.lerobot / "bin/lerobot-train"],
}
startup_seconds = {
    name: np.median([run_timed([*command, "--help"])[1] for _ in range(5)]) for name, command in commands.items()
}
rows = [
    (f"`{name} --help`", f"{seconds:.3f} s", f"{startup_seconds['lerobot-train'] / seconds:.0f}×")
    for name, seconds in startup_seconds.items()
]
write_table("startup", ["Command", "Median of 5", "Speedup over lerobot-train"], rows, lerobot=args.lerobot)
