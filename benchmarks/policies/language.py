"""One policy for Meta-World's MT10, evaluated on model-written instructions that are not in its training data."""

import numpy as np

import deftly
from benchmarks.common import (
    build_parser,
    format_rate,
    format_success,
    print_table,
    run_deftly,
    run_deftly_cached,
    write_table,
)
from deftly.envs.registry import find_task
from deftly.envs.rollout import get_episode_seeds, iterate_rollouts
from deftly.evaluation.actor import build_actor
from deftly.inference.source import open_policy

# Each task's first instruction is the development set, and the others are the test set.
UNSEEN_INSTRUCTIONS = {
    "reach": ("put your hand at the target", "reach out to the marked location", "get the gripper to the goal point"),
    "push": ("push the cylinder over to the target", "scoot the puck to the marker", "push the red thing to its goal"),
    "pick-place": (
        "lift the puck to the goal",
        "pick the cylinder up and take it to the target",
        "grip the object and carry it to the marker",
    ),
    "door-open": ("pull open the safe's door", "please open that door", "swing open the cabinet"),
    "drawer-open": ("tug the drawer open", "please open that drawer", "pull out the sliding drawer"),
    "drawer-close": ("shove the drawer closed", "please shut that drawer", "push the sliding drawer back in"),
    "button-press-topdown": ("depress the button", "please press that button", "push down on the red switch"),
    "peg-insert-side": (
        "stick the peg in the hole",
        "slide the rod into its socket",
        "insert the green bar into the box",
    ),
    "window-open": ("push the window open", "please open that window", "open up the sliding window"),
    "window-close": ("push the window closed", "please shut that window", "close up the sliding window"),
}

parser = build_parser(__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--development", action="store_true", help="use the development set, and write no results file")
args, training_options = parser.parse_known_args()
episode_count = 10 if args.development else 25


def evaluate_instruction(run, task, instruction=None):
    env = f"metaworld/{task}-v3"
    result = deftly.evaluate(run, env, episodes=episode_count, seed=args.seed, instruction=instruction, report=False)
    return {"successes": result.successes, "episodes": episode_count}


def classify_rollouts(run, instruction):
    """From pick-place's initial states, format the rates at which the puck, or only the hand, reaches the goal."""
    task = find_task("metaworld/pick-place-v3")
    actor = build_actor(deftly.load(run), open_policy(run).policy.get_features(), task, instruction)
    carry_count = 0
    reach_count = 0
    for rollout in iterate_rollouts(task, actor, get_episode_seeds("evaluate", args.seed, episode_count)):
        state = rollout.observations["state"]
        fingertips = state[:, :3] - [0, 0, 0.045]
        steps_at_goal = np.flatnonzero(np.linalg.norm(fingertips - state[:, -3:], axis=1) < 0.05)
        if rollout.success:
            carry_count += 1
        elif len(steps_at_goal) and np.linalg.norm(state[steps_at_goal[0], 4:7] - state[0, 4:7]) < 0.02:
            reach_count += 1
    return format_rate(carry_count, episode_count), format_rate(reach_count, episode_count)


directory = args.out / f"language-{args.seed}"
instructions = {task: texts[:1] if args.development else texts[1:] for task, texts in UNSEEN_INSTRUCTIONS.items()}
dataset = deftly.collect("metaworld/MT10", directory / "data", episodes=50, seed=args.seed)
assert not {text for texts in UNSEEN_INSTRUCTIONS.values() for text in texts} & set(dataset.tasks)
run = directory / "-".join(["run", *training_options])
state_only_run = directory / "state-only"
train_command = ("train", directory / "data", "--recipe", "metaworld-language", "--seed", args.seed, *training_options)
training = run_deftly_cached(run.with_suffix(".json"), *train_command, "--out", run)

results = {task: [evaluate_instruction(run, task, text) for text in texts] for task, texts in instructions.items()}
rows = [(task, format_success(*task_results)) for task, task_results in results.items()]
all_results = [result for task_results in results.values() for result in task_results]
rows.append((f"All; trained in {training['wall_seconds']:.0f} s", format_success(*all_results)))
if not args.development:
    run_deftly(*train_command, "--out", state_only_run, "--obs", "state", "--guidance", 1)
    state_only_results = [evaluate_instruction(state_only_run, task) for task in instructions]
    rows.append(("All, without the instruction", format_success(*state_only_results)))
print_table(["Task", "Success"], rows)

rows = [(text, *classify_rollouts(run, text)) for text in (*instructions["pick-place"], *instructions["reach"])]
if not args.development:
    rows.append(("The policy without instructions", *classify_rollouts(state_only_run, None)))
write_table("language", ["Instruction", "Carries the puck", "Reaches without it"], rows, save=not args.development)
