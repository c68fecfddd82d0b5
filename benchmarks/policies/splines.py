"""A `pusht-state` run, against the same recipe with B-spline actions."""

from benchmarks.common import build_parser, format_success, print_table, run_deftly

args = build_parser(__doc__, "data", "run").parse_args()
spline_run = args.out / "splines"
run_deftly("train", args.data, "--recipe", "pusht-state", "--spline-control-points", 6, "--out", spline_run)
rows = []
for name, run in (("No spline", args.run), ("`--spline-control-points 6`", spline_run)):
    result = run_deftly("eval", run, "--env", "pusht", "--episodes", 200, "--no-report")
    rows.append((name, format_success(result), f"{result['smoothness']['acceleration']:.2f}"))
print_table(["Policy", "Success", "Second difference of the actions, px"], rows)
