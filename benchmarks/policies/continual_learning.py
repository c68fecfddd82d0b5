"""Five Meta-World tasks, learned in sequence with adapters or with full fine-tuning, against joint training."""

import deftly
from benchmarks.common import build_parser, evaluate_cached, format_latency, format_success, print_table, write_table

TASKS = ["pick-place-v3", "door-open-v3", "push-v3", "window-open-v3", "peg-insert-side-v3"]
parser = build_parser(__doc__)
parser.add_argument("--episodes", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

directory = args.out / f"continual-{args.seed}"
envs = [f"metaworld/{task}" for task in TASKS]
datasets = [deftly.collect(env, directory / env, episodes=100, seed=args.seed) for env in envs]
first_training = deftly.train(datasets[0], directory / "first", recipe="metaworld-state", seed=args.seed)


def evaluate_training(training, env):
    return evaluate_cached(training.run, env, args.episodes, args.seed)


def build_row(label, trainings):
    """`trainings` has one result per task, or a single result for joint training."""
    final_results = [evaluate_training(trainings[-1], env) for env in envs]
    worst_result = min(final_results, key=lambda result: result["successes"])
    forgetting = ""
    if len(trainings) > 1:
        decreases = [
            evaluate_training(training, env)["success_rate"] - final_result["success_rate"]
            for training, env, final_result in zip(trainings, envs, final_results, strict=True)
        ]
        forgetting = f"{100 * max(decreases):.0f}"
    print(label, *map(format_success, final_results), sep=" | ")
    return (
        label,
        format_success(*final_results),
        f"{worst_result['successes']} of {worst_result['episodes']}",
        forgetting,
        f"{sum(training.seconds for training in trainings):.0f} s",
        format_latency(final_results[0]),
    )


rows = []
for method, label in {"adapter": "`finetune --data`, with adapters", "full": "`--method full`"}.items():
    trainings = [first_training]
    for task_count, dataset in enumerate(datasets[1:], start=2):
        run = directory / f"{method}{task_count}"
        trainings.append(
            deftly.finetune(trainings[-1].run, data=dataset, out=run, method=method, steps=1500, seed=args.seed)
        )
    rows.append(build_row(label, trainings))
joint_training = deftly.train(datasets, directory / "joint", recipe="metaworld-language", seed=args.seed)
rows.append(build_row("Joint training", [joint_training]))
write_table(
    "continual_learning", ["Method", "All five", "Worst task", "Forgetting, points", "Training", "Per chunk"], rows
)

# Ten additional demonstrations of the first task, for a run trained on 10 and for a run trained on 100.
additional_data = deftly.collect(envs[0], directory / "additional", episodes=10, seed=args.seed + 1)
small_training = deftly.train(
    datasets[0], directory / "small", recipe="metaworld-state", episodes="0:10", seed=args.seed
)
rows = []
for count, before in ((10, small_training), (100, first_training)):
    after = deftly.finetune(before.run, data=additional_data, out=directory / f"additional{count}", seed=args.seed)
    rows.append((count, *(format_success(evaluate_training(training, envs[0])) for training in (before, after))))
print_table(["Demonstrations", "Before", "After 10 more"], rows)
