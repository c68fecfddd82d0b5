"""MotionBenchMaker's Panda problems. DATA contains panda/ and motionbenchmaker.tar.gz.

Of each scene type, problems 1-25 are the training set, 26-30 the development set, and the rest the test set.
`train` writes a prior to --run. `time` requires an idle machine.
"""

import tarfile
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

import deftly
from benchmarks.common import build_parser, format_rate, print_table, write_table
from deftly.geometry import splines
from deftly.planning import Planner, load_problem, load_robot, train_planner
from deftly.planning.features import CONTROL_POINT_COUNT
from deftly.planning.refinement import Refiner
from deftly.planning.rrt import rrt_connect
from deftly.planning.world import World

parser = build_parser(__doc__, "data")
parser.add_argument("part", choices=["train", "solve", "time"])
parser.add_argument("--run", type=Path, help="default: the pretrained prior")
parser.add_argument(
    "--without", nargs="+", default=[], help="scene types that `train` excludes; the other parts use only these"
)
parser.add_argument("--paths", type=int, default=30_000)
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--development", action="store_true", help="use the development set")
parser.add_argument("--cpu-time", action="store_true", help="for `time` on a loaded machine; set OMP_NUM_THREADS=1")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
is_full_test_set = not (args.development or args.without)
robot = load_robot(args.data / "panda/panda_spherized.urdf")
if not (args.out / "problems").exists():
    with tarfile.open(args.data / "motionbenchmaker.tar.gz") as archive:
        archive.extractall(args.out, filter="data")


def iterate_problems(first_number, last_number, include_scene_type):
    """Yield the scene type, problem, world and goal of each valid problem in the inclusive range."""
    for request_path in sorted(args.out.glob("problems/*/request*.yaml")):
        scene_type = request_path.parent.name.removesuffix("_panda")
        number = int(request_path.stem[-4:])
        if first_number <= number <= last_number and include_scene_type(scene_type):
            problem = load_problem(request_path.with_name(f"scene{number:04}.yaml"), request_path)
            try:
                world = World(robot, problem)
                yield scene_type, problem, world, world.resolve_goals(problem, None)[0]
            except deftly.InputError as error:
                print(f"Invalid problem: {scene_type} {number}. {error}")


def load_training_problems():
    return [problem for _, problem, *_ in iterate_problems(1, 25, lambda scene_type: scene_type not in args.without)]


def load_test_cases():
    number_range = (26, 30) if args.development else (31, 999)
    return list(iterate_problems(*number_range, lambda scene_type: not args.without or scene_type in args.without))


def load_planner():
    return Planner.load(args.run, robot) if args.run else Planner.pretrained(robot)


class NearestNeighborPlanner(Planner):
    """Seeds refinement with the training paths whose endpoints are nearest, shifted linearly onto the new endpoints."""

    def sample(self, world, goal, noise, guide=None):
        offsets = np.array([world.start, goal]) - self.training_paths[:, [0, -1]]
        indices = np.square(offsets).sum((1, 2)).argsort()[: len(noise)]
        shifts = [splines.compute_line_control_points(*offsets[index], CONTROL_POINT_COUNT) for index in indices]
        control_points = self.training_paths[indices] + np.array(shifts)
        control_points[:, 0] = world.start
        control_points[:, -1] = goal
        return control_points


def generate_training_paths():
    from deftly.envs.shards import generate_shards
    from deftly.planning.expert_paths import ExpertPathGenerator

    job = ExpertPathGenerator(robot, load_training_problems(), args.seed)
    cache_directory = args.out / "-".join(["stored", *args.without])
    control_points = generate_shards(job, args.paths, 1000, cache_directory, "Solving")["controls"]
    return np.r_[control_points, control_points[:, ::-1]].astype(np.float64)


def train_prior():
    train_planner(robot, args.run, load_training_problems(), paths=args.paths, steps=args.steps, seed=args.seed)


def measure_success():
    planner = load_planner()
    cases = load_test_cases()
    baseline = NearestNeighborPlanner(robot)
    baseline.training_paths = generate_training_paths()
    planners = {"Diffusion": planner, "Nearest training paths": baseline, "Straight lines": Planner(robot)}
    outcomes = defaultdict(lambda: defaultdict(list))  # By method, then by scene type.
    plans = defaultdict(list)
    for scene_type, problem, world, goal in cases:
        noise = np.random.default_rng(args.seed).standard_normal((16, CONTROL_POINT_COUNT - 2, 7))
        samples = {name: method.sample(world, goal, noise) for name, method in planners.items()}
        samples["Guided diffusion"] = planner.sample(world, goal, noise, Refiner(world, 0.025, 40))
        for name, control_points in samples.items():
            curves = splines.compute_basis(CONTROL_POINT_COUNT, 100) @ Refiner(world, 0, 1).clip_to_limits(
                control_points
            )
            outcomes[f"{name}, unrefined"][scene_type].append(any(map(world.is_path_clear, curves)))
        for name, method in planners.items():
            plan = method.plan(problem, fallback=False, seed=args.seed)
            plans[name].append(plan)
            outcomes[name][scene_type].append(plan.solved)
        plan = planner.plan(problem, seed=args.seed)
        outcomes["With the fallback"][scene_type].append(plan.solved)
        segments = [
            np.linspace(start, end, 2 + int(np.abs(end - start).max() / 0.002)) for start, end in pairwise(plan.path)
        ]
        assert np.min(world.compute_distances(np.concatenate(segments), 0.01)) > 0

    rates = {name: format_rate(sum(map(sum, by_type.values())), len(cases)) for name, by_type in outcomes.items()}
    scene_columns = [f"{scene_type} ({len(values)})" for scene_type, values in outcomes["Diffusion"].items()]
    print_table(
        ["Solved", *scene_columns, f"All {len(cases)}"],
        [(name, *map(sum, by_type.values()), rates[name]) for name, by_type in outcomes.items()],
    )
    rates["Diffusion, unrefined"] += f"; guided, {rates['Guided diffusion, unrefined']}"
    is_solved_by_all = np.all([[plan.solved for plan in method_plans] for method_plans in plans.values()], 0)
    rows = []
    for name, method_plans in plans.items():
        worst_type, worst_outcomes = min(outcomes[name].items(), key=lambda item: np.mean(item[1]))
        rows.append(
            (
                name,
                rates[f"{name}, unrefined"],
                rates[name],
                f"{worst_type}, {sum(worst_outcomes)} of {len(worst_outcomes)}",
                f"{np.mean([plan.length for plan in method_plans], where=is_solved_by_all):.2f} rad",
                f"{1000 * np.mean([plan.seconds for plan in method_plans]):.0f} ms",
            )
        )
    write_table(
        "motion_success",
        ["Seeds", "Best of 16, unrefined", "Solved without the fallback", "Worst scene type", "Length", "Mean time"],
        rows,
        save=is_full_test_set,
    )


def search_path(problem, world, goal, shortcut_count):
    return rrt_connect(world, goal, np.random.default_rng(args.seed), 10**6, shortcut_count=shortcut_count)


def measure_time():
    planner = load_planner()
    cases = load_test_cases()
    methods = {
        "deftly, with validation and time parameterization": (
            lambda problem, world, goal: planner.plan(problem, seed=args.seed).path
        ),
        "RRT-Connect, 12 shortcuts": partial(search_path, shortcut_count=12),
        "RRT-Connect, 100 shortcuts": partial(search_path, shortcut_count=100),
    }
    read_clock = time.process_time if args.cpu_time else time.perf_counter
    durations_ms = defaultdict(list)
    lengths = defaultdict(list)
    for _, *case in [cases[0], *cases]:  # The first measurement is a warm-up.
        for name, find_path in methods.items():
            start_time = read_clock()
            path = find_path(*case)
            durations_ms[name].append(1000 * (read_clock() - start_time))
            lengths[name].append(np.linalg.norm(np.diff(path, axis=0), axis=1).sum())
    rows = []
    for name in methods:
        median_ms, p99_ms = np.percentile(durations_ms[name][1:], [50, 99])
        rows.append((name, f"{np.mean(lengths[name][1:]):.2f} rad", f"{median_ms:.1f} ms", f"{p99_ms:.0f} ms"))
    write_table("motion_time", ["Planner", "Mean length", "Median", "p99"], rows, save=is_full_test_set)
    lower_bound = np.mean([np.linalg.norm(goal - world.start) for *_, world, goal in cases])
    print(f"Mean length of straight lines that ignore obstacles: {lower_bound:.2f} rad")


{"train": train_prior, "solve": measure_success, "time": measure_time}[args.part]()
