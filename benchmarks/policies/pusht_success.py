"""Push-T from the human demonstrations: the recipe, over three seeds. Requires an idle machine."""

from benchmarks.common import build_parser, format_score, format_success, run_deftly_cached, write_table

args = build_parser(__doc__, "data").parse_args()


def measure_run(name, seed, options):
    """Return the training result, and the evaluations with 4 and with 8 executed actions per chunk."""
    run = args.out / name
    results = [run_deftly_cached(args.out / f"{name}.json", "train", args.data, "--out", run, *options, "--seed", seed)]
    for executed_count in (4, 8):
        # Each run is evaluated with its own seed, so that pooled episodes are independent.
        flags = ["--env", "pusht", "--episodes", 500, "--seed", seed, "--n-executed", executed_count, "--no-report"]
        results.append(run_deftly_cached(args.out / f"{name}-{executed_count}.json", "eval", run, *flags))
    return results


def build_row(label, *runs):
    trainings, *evaluations = zip(*runs, strict=True)
    seconds = max(training["wall_seconds"] for training in trainings)
    memory = max(training["peak_memory_gb"] for training in trainings)
    cells = [format_cell(*results) for results in evaluations for format_cell in (format_success, format_score)]
    return label, f"{seconds:.0f} s", f"{memory:.2f} GB", *cells


runs = [measure_run(f"pusht-state-{seed}", seed, ("--recipe", "pusht-state")) for seed in range(3)]
rows = [build_row(f"`pusht-state`, seed {seed}", run) for seed, run in enumerate(runs)]
rows.append(build_row("`pusht-state`, all three", *runs))
write_table(
    "pusht_success",
    ["Run", "Training", "Memory", "Success, execute 4", "Score", "Success, execute 8", "Score"],
    rows,
)
