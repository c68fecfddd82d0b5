"""Planning in image space, with actions for a tenth of the episodes, against behavior cloning on that tenth."""

import deftly
from benchmarks.common import build_parser, evaluate_cached, format_latency, format_success, write_table

parser = build_parser(__doc__)
parser.add_argument("--task", default="reach-v3")
parser.add_argument("--cameras", nargs="+", default=["corner4:96x96", "corner:96x96"])
parser.add_argument("--episodes", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

env = f"metaworld/{args.task}"
directory = args.out / f"videos-{args.task}-{args.seed}"
dataset = deftly.collect(env, directory / "all", episodes=60, obs=["agent_pos", *args.cameras], seed=args.seed)
# A copy with only the cameras, so that training cannot read any other key of these episodes.
vector_keys = [*set(dataset.shapes) - set(dataset.cameras)]
videos = deftly.convert(dataset, directory / "videos", episodes="6:60", leave_out=vector_keys)
variants = {
    "`video-plans`": ("video-plans", {"videos": (videos.source,)}),
    "Behavior cloning on the six": ("cloning", {"hierarchy": None, "state_noise": None}),
}
rows = []
for label, (name, options) in variants.items():
    training = deftly.train(dataset, directory / name, recipe="video-plans", episodes="0:6", seed=args.seed, **options)
    result = evaluate_cached(training.run, env, args.episodes, args.seed)
    rows.append((label, format_success(result), f"{training.seconds:.0f} s", format_latency(result)))
write_table("point_tracks", ["Policy", "Success", "Training", "Per chunk"], rows)
