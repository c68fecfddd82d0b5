"""The camera defaults on Meta-World's pick-place, whose actions are deltas and whose puck covers about two pixels."""

import deftly
from benchmarks.common import build_parser, evaluate_cached, format_success, run_deftly_cached, write_table

ENV = "metaworld/pick-place-v3"

run = build_parser(__doc__).parse_args().out / "metaworld-cameras"
observations = ["agent_pos", "corner2:120x160", "behindGripper:120x160"]
data = deftly.collect(ENV, run.with_name(f"{run.name}-data"), episodes=50, obs=observations).source
training = run_deftly_cached(run.with_suffix(".json"), "train", data, "--out", run)
row = (f"{training['wall_seconds'] / 60:.1f} min", format_success(evaluate_cached(run, ENV, 100, 0)))
write_table("metaworld_cameras", ["Training", "Success"], [row])
