"""A `pusht-state` run under a keep-out disc and a speed limit, neither of which applied in training."""

import numpy as np
import torch

import deftly
from benchmarks.common import build_parser, format_rate, write_table
from deftly.envs.registry import find_task
from deftly.envs.rollout import get_episode_seeds

CENTER = np.array([360.0, 180.0])
RADIUS = 30.0
MAX_STEP = 20.0
LABELS = {
    "unconstrained": "Unconstrained",
    "guidance": "Guidance alone",
    "clipping": "Clipping alone",
    "projection": "`constrain`, with the guard",
}
parser = build_parser(__doc__, "run")
parser.add_argument("--episodes", type=int, default=500)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--methods", nargs="+", choices=list(LABELS), default=list(LABELS))
parser.add_argument("--scale", type=float, default=0.003, help="weight of the guidance cost")
args = parser.parse_args()
env = find_task("pusht").make_env()


def compute_cost(chunks):
    penetration = (RADIUS + 10 - (chunks - chunks.new_tensor(CENTER)).norm(dim=-1)).relu()
    excess_step = torch.relu(chunks.diff(dim=1).abs() - 0.8 * MAX_STEP)
    return args.scale * (penetration.square().sum(1) + excess_step.square().sum((1, 2)))


def clip_action(action, previous_action):
    """Clip `action` to within MAX_STEP of `previous_action`, then project it to at least 10 px outside the disc."""
    offset = previous_action + (action - previous_action).clip(-MAX_STEP, MAX_STEP) - CENTER
    return CENTER + offset * max(1, (RADIUS + 10) / np.linalg.norm(offset))


def measure_method(method):
    if method == "projection":
        policy = deftly.constrain(args.run, "state[0:2]", keep_out=[(*CENTER, RADIUS)], max_step=MAX_STEP)
    elif method == "guidance":
        policy = deftly.steer(args.run, cost=compute_cost, guard=False)
    else:
        policy = deftly.load(args.run, guard=False)
    outcomes = []
    rejection_count = 0
    for seed in get_episode_seeds("evaluate", args.seed, 2 * args.episodes):
        policy.reset(seed)
        observation = env.reset(seed=seed)[0]
        action = observation["state"][:2]
        if np.linalg.norm(action - CENTER) < RADIUS or len(outcomes) == args.episodes:
            continue
        positions = [action]
        info = {"success": False}
        done = False
        while not done:
            try:
                action = (
                    clip_action(policy.act(observation), action) if method == "clipping" else policy.act(observation)
                )
            except deftly.InputError:
                rejection_count += 1
                break
            observation, _, terminated, truncated, info = env.step(action)
            done = terminated or truncated
            positions.append(observation["state"][:2])
        entered_disc = np.linalg.norm(np.array(positions) - CENTER, axis=1).min() < RADIUS
        exceeded_limit = np.abs(np.diff(positions, axis=0)).max(initial=0) > MAX_STEP
        outcomes.append((info["success"], entered_disc, exceeded_limit))
    print(f"{method}: the policy raised InputError in {rejection_count} episodes")
    success_count, *violation_counts = np.sum(outcomes, 0).tolist()
    return LABELS[method], format_rate(success_count, len(outcomes)), *violation_counts


write_table(
    "constraints",
    ["Method", "Success", "Episodes in the disc", "Episodes over the speed limit"],
    map(measure_method, args.methods),
)
