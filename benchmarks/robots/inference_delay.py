"""A Push-T run behind the controller and its guard, with simulated inference latency."""

import numpy as np

import deftly
from benchmarks.common import build_parser, format_rate, write_table
from deftly.envs.registry import find_task
from deftly.envs.rollout import get_episode_seeds
from deftly_runtime.simulated import SimulatedLatencyExecutor

parser = build_parser(__doc__, "run")
parser.add_argument("--episodes", type=int, default=300)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--rows",
    nargs="+",
    default=["0", "1", "2", "3", "123", "2-", "123-"],
    help="each digit is a delay in steps, of which one is sampled per request; a trailing - disables blending",
)
args = parser.parse_args()
policy = deftly.load(args.run)
env = find_task("pusht").make_env()


def measure_row(specification):
    delays = [int(digit) for digit in specification.rstrip("-")]
    blend = not specification.endswith("-")
    rng = np.random.default_rng(0)
    executor = SimulatedLatencyExecutor(lambda: rng.choice(delays))
    controller = deftly.Controller(policy, blend=blend, executor=executor)
    success_count = 0
    hold_count = 0
    boundary_distances = []
    interior_distances = []
    for seed in get_episode_seeds("evaluate", args.seed, args.episodes):
        controller.reset(seed)
        observation = env.reset(seed=seed)[0]
        previous_action = None
        done = False
        while not done:
            chunk_count = controller.chunks
            action = controller.step(observation)
            if previous_action is not None:
                distances = boundary_distances if controller.chunks > chunk_count else interior_distances
                distances.append(np.linalg.norm(action - previous_action))
            previous_action = action
            observation, _, terminated, truncated, info = env.step(action)
            done = terminated or truncated
            executor.tick()
        success_count += info["success"]
        hold_count += controller.held
    print(f"Row {specification}: {hold_count} steps had no action")
    return (
        f"{', '.join(map(str, delays))}{', at random' * (len(delays) > 1)}",
        "blended" if blend else "spliced",
        format_rate(success_count, args.episodes),
        *(f"{np.mean(values):.1f} px" if values else "" for values in (boundary_distances, interior_distances)),
    )


write_table(
    "inference_delay",
    ["Delay in steps", "Chunks", "Success", "Distance at a chunk boundary", "Within a chunk"],
    map(measure_row, args.rows),
)
