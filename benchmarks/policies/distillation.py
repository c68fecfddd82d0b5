"""One-step students of a `pusht-state` teacher, on the same 2,000 initial states. Requires an idle machine."""

from benchmarks.common import build_parser, format_score, format_success, run_deftly_cached, write_table
from deftly.diffusion.config import DISTILLATION_METHODS

parser = build_parser(__doc__, "teacher")
parser.add_argument("--methods", nargs="+", default=DISTILLATION_METHODS)
args = parser.parse_args()


def build_row(name, run, distillation_time, *flags):
    arguments = ["eval", run, "--env", "pusht", "--episodes", 2000, "--no-report", *flags]
    result = run_deftly_cached(args.out / f"distill-{name}-eval.json", *arguments)
    latency = f"{result['latency_ms']['p50']:.3f} ms"
    return name, distillation_time, format_success(result), format_score(result), latency


rows = [
    build_row("teacher", args.teacher, ""),
    build_row("teacher in one step", args.teacher, "", "--sampling-steps", 1),
]
for method in args.methods:
    run = args.out / f"distill-{method}"
    distillation = run_deftly_cached(
        run.with_suffix(".json"), "distill", args.teacher, "--out", run, "--method", method
    )
    rows.append(build_row(method, run, f"{distillation['wall_seconds']:.0f} s"))
write_table("distillation", ["Policy", "Distillation", "Success", "Score", "Time per chunk"], rows)
