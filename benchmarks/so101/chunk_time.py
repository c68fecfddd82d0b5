"""The time per chunk of an exported default policy, from two raw 640×480 frames. Run it on one core, with taskset."""

import numpy as np

import deftly
from benchmarks.common import build_parser, write_table
from deftly.evaluation.statistics import measure_chunk_latency

directory = build_parser(__doc__).parse_args().out / "so101"
cameras = ["front:480x640", "wrist:480x640"]
data = deftly.collect("so101/pick-place", directory / "vga-data", episodes=2, obs=["state", *cameras])
deftly.train(data, directory / "vga", steps=10)  # the time does not depend on the weights
policy = deftly.load(deftly.export(directory / "vga", directory / "vga.onnx").path)
observations = [
    {key: np.asarray(next(iter(data.stream(key, episode)))) for key in policy.spec.observations} for episode in (0, 1)
]
latency = measure_chunk_latency(policy, observations, seconds=10)
write_table("so101_chunk_time", ["p50", "p99"], [[f"{value:.1f} ms" for value in latency.values()]])
