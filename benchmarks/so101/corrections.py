"""Fine-tuning a mediocre pick-place policy on 20 corrections, beside 20 new demonstrations."""

import numpy as np

import deftly
from benchmarks.common import build_parser, format_success, run_deftly_cached, write_table
from benchmarks.so101.runs import collect_demonstrations, evaluate_run, format_minutes, train_cached
from deftly.envs.registry import find_task
from deftly.envs.rendering import get_rendering_variables
from deftly.envs.rollout import get_episode_seeds
from deftly.envs.so101.teleoperator import Teleoperator
from deftly.envs.workers import open_worker_pool

TASK = "pick-place"
EPISODE_COUNT = 20
CLOSED_OPENING = 20
"""Of 100. A gripper that closes further than this holds no cube."""
STALL_STEPS = 240
"""The operator takes over after this many steps without lifting the cube, or twice as many without success."""


def record_episode(task, env, policy, seed):
    """Return the frames of one episode in which the operator takes over after a visible mistake, or None."""
    policy.reset(seed)
    observation = env.reset(seed=seed)[0]
    operator = None
    frames = []
    has_opened = False
    done = False
    while not done:
        frame = {"state": observation["state"]} | env.render_observations(task.render_shapes)
        opening = observation["state"][5]
        is_lifted = observation["object_poses"][2] > 0.03
        has_missed = has_opened and opening < CLOSED_OPENING / 2
        has_opened |= opening > 1.5 * CLOSED_OPENING
        if operator is None and (has_missed or len(frames) > STALL_STEPS * (1 + is_lifted)):
            operator = Teleoperator(TASK, is_takeover=True)
        action = operator(observation) if operator else policy.act(frame)
        action = np.clip(action, env.action_space.low, env.action_space.high).astype(np.float32)
        frames.append(frame | {"action": action, "intervention": np.array([operator is not None])})
        observation, _, terminated, truncated, info = env.step(action)
        done = terminated or truncated
    return frames if operator and info["success"] else None


def record_corrections(run, out):
    task = find_task(f"so101/{TASK}")
    env = task.make_env()
    policy = deftly.load(run)
    seeds = iter(get_episode_seeds("collect", 2, 1000))
    with deftly.DatasetWriter(out, task.rate, actions=task.actions) as writer:
        while writer.episodes < EPISODE_COUNT:
            if frames := record_episode(task, env, policy, next(seeds)):
                columns = {key: np.stack([frame[key] for frame in frames]) for key in frames[0]}
                writer.add_episode(columns, task.instructions[0])


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--demonstrations", type=int, default=15, help="for a first policy near 60%% success")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    options = ("--episodes", f"0:{args.demonstrations}", "--steps", args.steps)
    run, _ = train_cached(args.out, TASK, f"first-{args.demonstrations}-{args.steps}", *options)
    corrections = run.with_name(f"{run.name}-corrections-data")
    with open_worker_pool(1, None, **get_rendering_variables()) as pool:
        pool.submit(record_corrections, run, corrections).result()
    datasets = {
        "corrections": corrections,
        "demonstrations": collect_demonstrations(args.out, TASK, EPISODE_COUNT, seed=2),
    }
    rows = [
        (f"The first policy, from {args.demonstrations} demonstrations", "", format_success(evaluate_run(run, TASK)))
    ]
    for name, data in datasets.items():
        tuned = run.with_name(f"{run.name}-{name}")
        mixing = ("--new-data-fraction", 0.5) * (name == "demonstrations")  # as corrections are by default
        result = run_deftly_cached(tuned.with_suffix(".json"), "finetune", run, "--data", data, "--out", tuned, *mixing)
        rows.append((f"With {EPISODE_COUNT} {name}", format_minutes(result), format_success(evaluate_run(tuned, TASK))))
    write_table("so101_corrections", ["Policy", "Fine-tuning", "Success"], rows)
