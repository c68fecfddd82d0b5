"""LeRobot's ACT and diffusion policy on pick-place, trained for as long as deftly; ACT also four times as long."""

import sys

from benchmarks.common import build_parser, format_success, load_or_compute, run_lerobot_script, write_table
from benchmarks.so101.runs import EPISODE_COUNT, TEST_SEED, collect_demonstrations, evaluate_run, train_with_defaults
from deftly.hub import WEIGHTS_FILENAME, PretrainedModel
from deftly.models.encoders.config import PretrainedResNetConfig

TASK = "pick-place"
TIME_FACTORS = {"act": (1, 4), "diffusion": (1,)}

parser = build_parser(__doc__, lerobot=True)
parser.add_argument("--policies", nargs="+", default=list(TIME_FACTORS))
parser.add_argument("--diffusion-episodes", type=int, default=EPISODE_COUNT, help="each takes about a minute")
args = parser.parse_args()
run, training = train_with_defaults(args.out, TASK)
data = collect_demonstrations(args.out, TASK)
resnet_weights = PretrainedModel.from_name(PretrainedResNetConfig.default_model).get_directory() / WEIGHTS_FILENAME


def run_cached(name, *arguments):
    path = args.out / "so101" / f"lerobot-{name}.json"
    return load_or_compute(path, lambda: run_lerobot_script(args.lerobot, "so101_baseline.py", *arguments))


minutes = training["wall_seconds"] / 60
rows = [("deftly", f"{minutes:.0f} min", training["steps"], format_success(evaluate_run(run, TASK)))]
for policy in args.policies:
    durations = [60 * minutes * factor for factor in TIME_FACTORS[policy]]
    episode_count = args.diffusion_episodes if policy == "diffusion" else EPISODE_COUNT
    out = args.out / "so101" / f"lerobot-{policy}"
    checkpoints = run_cached(policy, "train", policy, data, out, resnet_weights, *durations)
    for seconds, checkpoint in zip(durations, checkpoints, strict=True):
        arguments = (checkpoint["path"], sys.executable, f"so101/{TASK}", TEST_SEED, episode_count)
        result = run_cached(f"{policy}-{checkpoint['steps']}", "eval", *arguments)
        rows.append((f"LeRobot's {policy}", f"{seconds / 60:.0f} min", checkpoint["steps"], format_success(result)))
write_table("so101_lerobot", ["Policy", "Training", "Steps", "Success"], rows, lerobot=args.lerobot)
