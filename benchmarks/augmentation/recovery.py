"""Five Meta-World demonstrations, with and without trajectory augmentation."""

from functools import partial

from benchmarks.common import build_parser, format_success, load_or_compute, print_table, run_deftly, write_table

AUGMENT_OPTIONS = {"none": None, "perturbations": ["--object-position-std", 0], "recipe": []}
parser = build_parser(__doc__)
parser.add_argument("--tasks", nargs="+", default=["pick-place-v3", "push-v3", "peg-insert-side-v3"])
parser.add_argument("--variants", nargs="+", choices=list(AUGMENT_OPTIONS), default=["none", "recipe"])
parser.add_argument("--episodes", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def train_and_evaluate(task, variant):
    env = f"metaworld/{task}"
    seed_option = ["--seed", args.seed]
    data = args.out / f"five-{task}-{args.seed}"
    run = data.with_name(f"{data.name}-{variant}-run")
    run_deftly("collect", env, "--episodes", 5, "--out", data, *seed_option)
    if AUGMENT_OPTIONS[variant] is not None:
        augmented_data = data.with_name(f"{data.name}-{variant}")
        options = ["--recipe", "metaworld-recovery", *AUGMENT_OPTIONS[variant], *seed_option]
        run_deftly("augment", data, "--out", augmented_data, *options)
        data = augmented_data
    run_deftly("train", data, "--recipe", "metaworld-state", "--out", run, *seed_option)
    return run_deftly("eval", run, "--env", env, "--episodes", args.episodes, "--no-report", *seed_option)


def measure_cell(task, variant):
    cache_path = args.out / f"five-{task}-{args.seed}-{variant}.json"
    return format_success(load_or_compute(cache_path, partial(train_and_evaluate, task, variant)))


rows = [(task.removesuffix("-v3"), *(measure_cell(task, variant) for variant in args.variants)) for task in args.tasks]
if args.variants == parser.get_default("variants"):
    write_table("recovery", ["Task", "Five demonstrations", "With recoveries"], rows)
else:
    print_table(["Task", *args.variants], rows)
