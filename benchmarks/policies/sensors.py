"""Policies with image and point cloud observations.

`cameras` trains `pusht-image` and two-camera pick-place, `points` the DP3 tasks, and `encoders` the small encoders.
"""

import deftly
from benchmarks.common import build_parser, format_latency, format_score, format_success, run_deftly_cached, write_table

# Success rates that the DP3 paper reports, in percent.
DP3_SUCCESS = {
    "dial-turn": 66,
    "lever-pull": 79,
    "handle-pull": 53,
    "hammer": 76,
    "peg-insert-side": 69,
    "bin-picking": 34,
    "assembly": 99,
    "disassemble": 69,
}
parser = build_parser(__doc__)
parser.add_argument("part", choices=["cameras", "points", "encoders"])
parser.add_argument("--zarr", help="path of pusht.zarr; without it, `cameras` omits Push-T and writes no results file")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def train_and_evaluate(name, data, env, episodes, *options):
    run = args.out / f"{name}-{args.seed}"
    training_arguments = ("train", data, "--out", run, "--seed", args.seed, *options)
    training = run_deftly_cached(run.with_suffix(".train.json"), *training_arguments)
    evaluation_arguments = ("eval", run, "--env", env, "--episodes", episodes, "--no-report", "--seed", args.seed)
    result = run_deftly_cached(run.with_suffix(".eval.json"), *evaluation_arguments)
    return result | {"training_time": f"{training['wall_seconds']:.0f} s"}


def collect_data(name, env, episodes, *obs):
    return deftly.collect(env, args.out / f"{name}-{args.seed}-data", episodes=episodes, obs=obs, seed=args.seed).source


def measure_cameras():
    results = {}
    if args.zarr:
        results["`pusht-image`"] = train_and_evaluate("pusht-image", args.zarr, "pusht", 500, "--recipe", "pusht-image")
    env = "metaworld/pick-place-v3"
    data = collect_data("two-cameras", env, 50, "agent_pos", "corner2:480x640", "behindGripper:480x640")
    results["Two-camera pick-place"] = train_and_evaluate(
        "two-cameras", data, env, 100, *("--precision", "float32", "--holdout", 0.04)
    )
    rows = []
    for name, result in results.items():
        cells = [format_cell(result) for format_cell in (format_success, format_score, format_latency)]
        rows.append((name, result["training_time"], result["episodes"], *cells))
        print(f"{name}: p99 per chunk is {result['latency_ms']['p99']:.2f} ms")
    write_table(
        "cameras", ["Policy", "Training", "Episodes", "Success", "Score", "Per chunk"], rows, save=bool(args.zarr)
    )


def measure_point_clouds():
    results = []
    rows = []
    for task, reported_success in DP3_SUCCESS.items():
        env = f"metaworld/{task}-v3"
        data = collect_data(f"points-{task}-v3", env, 10, "agent_pos", "points")
        result = train_and_evaluate(f"points-{task}-v3", data, env, 50, "--recipe", "metaworld-points")
        results.append(result)
        rows.append((task, result["training_time"], format_success(result), f"{reported_success}%"))
        print(f"{task}: {format_latency(result)} per chunk")
    rows.append(("All", "", format_success(*results), f"{sum(DP3_SUCCESS.values()) / len(DP3_SUCCESS):.0f}%"))
    write_table("point_clouds", ["Task", "Training", "Success", "DP3 paper"], rows)


def measure_encoders():
    # The lever's position varies over 20 by 10 cm, so the hand's position alone does not solve the task.
    env = "metaworld/lever-pull-v3"
    data = collect_data("encoders", env, 20, "agent_pos", "corner4", "corner4_depth", "points")
    image = ("--obs", "agent_pos", "corner4", "--encoders", "cnn", "--scene-augment", 0, "--noise-samples", 8)
    cloud = ("--obs", "agent_pos", "points", "--cloud-origin", "agent_pos[0:3]")
    variants = {
        "None: the hand's position alone": ("--obs", "agent_pos", "--batch-size", 128),
        "`cnn`": image,
        "`cnn`, on depth": ("--obs", "agent_pos", "corner4_depth"),
        "`cnn`, with a goal image": (*image, "--goal", "corner4"),
        **{f"`{name}`": (*cloud, "--encoders", name) for name in ("pointnet", "local-pointnet", "scene-tokens")},
    }
    shared_options = ("--steps", 800, "--holdout", 0, "--sampler", "euler", "--sampling-steps", 4, "--n-executed", 8)
    shared_options += ("--horizon", 16, "--noise-scale", 1, "--no-trim-idle", "--state-noise", 0)
    shared_options += ("--width", 128, "--depth", 4, "--batch-size", 64)
    rows = []
    for index, (name, options) in enumerate(variants.items()):
        result = train_and_evaluate(f"encoder{index}", data, env, 30, *shared_options, *options)
        rows.append((name, format_success(result), result["training_time"], format_latency(result)))
    write_table("encoders", ["Encoder", "Success", "Training", "Per chunk"], rows)


{"cameras": measure_cameras, "points": measure_point_clouds, "encoders": measure_encoders}[args.part]()
