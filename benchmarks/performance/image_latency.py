"""Time per chunk of a `pusht-image` run, against LeRobot's default image policy. Requires an idle machine."""

import numpy as np

import deftly
from benchmarks.common import build_parser, print_table, run_lerobot_script
from deftly.evaluation.statistics import measure_chunk_latency

args = build_parser(__doc__, "run", lerobot=True).parse_args()
rng = np.random.default_rng(0)
observations = [
    {"img": rng.integers(256, size=(96, 96, 3), dtype=np.uint8), "agent_pos": rng.uniform(0, 512, 2)} for _ in range(99)
]
deftly_ms = measure_chunk_latency(deftly.load(args.run), observations, chunks=5000, seconds=10)["p50"]
lerobot_result = run_lerobot_script(args.lerobot, "policy_timer.py", "act-image", 512, 8)
lerobot_ms = np.median(lerobot_result["ms"])
print_table(
    ["deftly", f"LeRobot, {lerobot_result['parameters'] / 1e6:.0f}M, DDIM-10", "Ratio"],
    [(f"{deftly_ms:.3f} ms", f"{lerobot_ms:.0f} ms", f"{lerobot_ms / deftly_ms:,.0f}×")],
)
