"""Success before and after `finetune --env`: of `pusht-state`, and of Meta-World policies with few demonstrations.

Unrecognized options are passed to `finetune`. With any of those, or without --pusht, no results file is written.
"""

from pathlib import Path

from benchmarks.common import build_parser, format_success, run_deftly, run_deftly_cached, write_table

DEMONSTRATION_COUNTS = {"pick-place-v3": 5, "peg-insert-side-v3": 3}
parser = build_parser(__doc__)
parser.add_argument("--pusht", type=Path, metavar="DATA", help="path of pusht.zarr")
parser.add_argument("--tasks", nargs="*", default=list(DEMONSTRATION_COUNTS), help="Meta-World tasks")
parser.add_argument("--seed", type=int, default=0)
args, extra_options = parser.parse_known_args()


def evaluate_run(run, env, episode_count):
    flags = ["--env", env, "--episodes", episode_count, "--seed", args.seed, "--no-report"]
    return run_deftly_cached(run.with_name(f"{run.name}.eval.json"), "eval", run, *flags)


def measure_finetuning(base_run, env, episode_count, *options):
    options = [*options, *extra_options]
    run = base_run.with_name("-".join([base_run.name, "tuned", *(option.strip("-") for option in options)]))
    flags = ["--env", env, "--out", run, "--seed", args.seed, *options]
    result = run_deftly_cached(run.with_name(f"{run.name}.json"), "finetune", base_run, *flags)
    return (
        f"`{options[options.index('--method') + 1]}`" if "--method" in options else "default",
        episode_count,
        format_success(evaluate_run(base_run, env, episode_count)),
        format_success(evaluate_run(run, env, episode_count)),
        f"{result['ticks']:,}",
        f"{result['wall_seconds'] / 60:.1f} min",
    )


rows = []
if args.pusht:
    base_run = args.out / f"pusht-state-{args.seed}"
    run_deftly("train", args.pusht, "--recipe", "pusht-state", "--seed", args.seed, "--out", base_run)
    rows.append(("Push-T", *measure_finetuning(base_run, "pusht", 500)))
    if not extra_options:
        rows.append(("Push-T", *measure_finetuning(base_run, "pusht", 500, "--method", "dppo", "--minutes", "5")))
for task in args.tasks:
    name = task.removesuffix("-v3")
    env = f"metaworld/{task}"
    data = args.out / f"few-shot-{name}-data"
    base_run = args.out / f"few-shot-{name}"
    run_deftly("collect", env, "--episodes", DEMONSTRATION_COUNTS.get(task, 2), "--seed", args.seed, "--out", data)
    run_deftly("train", data, "--recipe", "metaworld-state", "--steps", 600, "--seed", args.seed, "--out", base_run)
    rows.append((name, *measure_finetuning(base_run, env, 100)))
write_table(
    "online_rl",
    ["Task", "Method", "Episodes", "Before", "After", "Environment steps", "Time"],
    rows,
    save=bool(args.pusht) and not extra_options,
)
