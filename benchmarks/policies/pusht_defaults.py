"""Push-T from state with no recipe, over 500 episodes for each training seed."""

import deftly
from benchmarks.common import build_parser, evaluate_cached, format_score, format_success, write_table

parser = build_parser(__doc__, "data")
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
args = parser.parse_args()
rows = []
for seed in args.seeds:
    run = deftly.train(args.data, args.out / f"pusht-defaults-{seed}", obs="state", seed=seed).run
    result = evaluate_cached(run, "pusht", 500, seed)
    rows.append((seed, format_success(result), format_score(result)))
write_table("pusht_defaults", ["Seed", "Success", "Score"], rows)
