"""Pick-place behind the controller and its guard, with late replies: inpainting, and conditioning on the prefix."""

import deftly
from benchmarks.common import build_parser, format_rate, load_or_compute, write_table
from benchmarks.so101.runs import EPISODE_COUNT, TEST_SEED, train_cached, train_with_defaults
from deftly.envs.registry import find_task
from deftly.envs.rendering import get_rendering_variables
from deftly.envs.rollout import get_episode_seeds
from deftly.envs.workers import open_worker_pool
from deftly_runtime.simulated import SimulatedLatencyExecutor

TASK = "pick-place"


def count_successes(run, delay):
    task = find_task(f"so101/{TASK}")
    env = task.make_env()
    executor = SimulatedLatencyExecutor(lambda: delay)
    controller = deftly.Controller(deftly.load(run), executor=executor)
    success_count = 0
    for seed in get_episode_seeds("evaluate", TEST_SEED, EPISODE_COUNT):
        controller.reset(seed)
        state = env.reset(seed=seed)[0]["state"]
        done = False
        while not done:
            action = controller.step({"state": state} | env.render_observations(task.render_shapes))
            observation, _, terminated, truncated, info = env.step(action)
            state = observation["state"]
            done = terminated or truncated
            executor.tick()
        success_count += info["success"]
    return success_count


def measure_cell(run, delay):
    with open_worker_pool(1, None, **get_rendering_variables()) as pool:
        count = load_or_compute(run / f"delay-{delay}.json", lambda: pool.submit(count_successes, run, delay).result())
    return format_rate(count, EPISODE_COUNT)


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--max-delays", nargs="+", type=int, default=[0, 9], help="of the policies; 0 only inpaints")
    parser.add_argument("--delays", nargs="+", type=int, default=[0, 3, 9], help="in steps of 33 ms")
    args = parser.parse_args()
    rows = []
    for max_delay in args.max_delays:
        options = (f"max-delay-{max_delay}", "--max-delay", max_delay)
        run, _ = train_cached(args.out, TASK, *options) if max_delay else train_with_defaults(args.out, TASK)
        label = f"`--max-delay {max_delay}`" if max_delay else "The defaults, which inpaint"
        rows += [(label, f"{1000 * delay // 30} ms", measure_cell(run, delay)) for delay in args.delays]
    write_table("so101_delay", ["Policy", "Delay", "Success"], rows)
