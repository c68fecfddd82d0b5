"""`pusht-state` with and without waypoints, and with 4 or 16 executed actions per chunk."""

import deftly
from benchmarks.common import build_parser, evaluate_cached, format_success, write_table

parser = build_parser(__doc__, "zarr")
parser.add_argument("--episodes", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

baseline_run, waypoint_run = (
    deftly.train(args.zarr, args.out / f"{name}-{args.seed}", recipe="pusht-state", waypoints=value, seed=args.seed).run
    for name, value in {"no-waypoints": None, "waypoints": 0.02}.items()
)
variants = {
    "Every 4 steps": (baseline_run, {}),
    "Every 16 steps": (baseline_run, {"n_executed": 16}),
    "`--waypoints 0.02`, every 4 steps": (waypoint_run, {}),
}
rows = []
for name, (run, options) in variants.items():
    result = evaluate_cached(run, "pusht", args.episodes, args.seed, **options)
    rows.append((name, format_success(result), f"{result['mean_length']:.0f}"))
write_table("waypoints", ["New chunk", "Success", "Steps per episode"], rows)
