"""Offline reinforcement learning against imitation: on mixed Meta-World data, and on OGBench's cube-single play."""

from benchmarks.common import build_parser, format_success, print_table, run_deftly, run_deftly_cached, write_table

ALGORITHMS = ["idql", "decision-diffuser", "dql", "fql", "adapt-diffuser", "diffuser"]
BASELINES = {
    "imitation": ("Imitation: `metaworld-state`", "metaworld-state"),
    # The network and the batch sampling of the RL recipes, without ranking by value.
    "imitation-by-episode": ("Imitation as `idql --candidates 1`", "idql", "--candidates", 1),
}
parser = build_parser(__doc__)
parser.add_argument("part", choices=["mixed", "play"])
parser.add_argument("--methods", nargs="+", help="recipe names, or imitation; default: those of the docs")
parser.add_argument("--tasks", type=int, nargs="+", default=[1, 2, 3, 4, 5])
parser.add_argument("--episodes", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def train_and_evaluate(name, data, env, *options):
    run = args.out / f"{name}-{args.seed}"
    training = run_deftly_cached(run.with_suffix(".json"), "train", data, "--out", run, "--seed", args.seed, *options)
    flags = ["--env", env, "--episodes", args.episodes, "--seed", args.seed, "--no-report"]
    result = run_deftly_cached(args.out / f"{run.name}-{env.rpartition('/')[2]}.json", "eval", run, *flags)
    return result | {"training_seconds": training["wall_seconds"]}


def measure_mixed_data():
    data = args.out / "mixed"
    env = "metaworld/pick-place-v3"
    run_deftly("collect", env, "--episodes", 200, "--noisy", 0.8, "--noise", 2, "--seed", args.seed, "--out", data)
    rows = []
    for method in args.methods or [*ALGORITHMS, *BASELINES]:
        label, *recipe_options = BASELINES.get(method, (f"`{method}`", method))
        result = train_and_evaluate(f"mixed-{method}", data, env, "--recipe", *recipe_options)
        rows.append((label, format_success(result), f"{result['training_seconds']:.0f} s"))
    write_table("offline_rl_mixed", ["Recipe", "Success", "Training"], rows, save=not args.methods)


def measure_play_data():
    data = args.out / "cube-play"
    run_deftly("collect", "ogbench/cube-single-v0", "--play", "--episodes", 1000, "--seed", args.seed, "--out", data)
    rows = []
    for method in args.methods or ["idql", "imitation"]:
        results = []
        for task in args.tasks:
            env = f"ogbench/cube-single-singletask-task{task}-v0"
            if method == "imitation":
                results.append(train_and_evaluate("play-imitation", data, env, "--obs", "state"))
            else:
                options = ["--recipe", method, "--reward", f"next.task{task}.reward"]
                results.append(train_and_evaluate(f"play-{method}-{task}", data, env, *options))
        print(f"{method}: the longest training took {max(result['training_seconds'] for result in results):.0f} s")
        cells = [f"{result['successes']}/{result['episodes']}" for result in results]
        rows.append(("Imitation" if method == "imitation" else f"`{method}`", *cells, format_success(*results)))
    if args.methods or args.tasks != parser.get_default("tasks"):
        print_table(["Method", *(f"Task {task}" for task in args.tasks), "All"], rows)
    else:
        write_table("offline_rl_play", ["Method", "Task 1", "Task 2", "Task 3", "Task 4", "Task 5", "All"], rows)


{"mixed": measure_mixed_data, "play": measure_play_data}[args.part]()
