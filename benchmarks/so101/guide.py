"""The SO-101 guide's commands, from a trained run to lerobot-rollout, with the simulated arm as the robot."""

import sys

from benchmarks.common import build_parser, format_rate, run_deftly, run_lerobot_script, run_timed, write_table
from benchmarks.so101.runs import TEST_SEED, collect_demonstrations, train_with_defaults

parser = build_parser(__doc__, lerobot=True)
parser.add_argument("--episodes", type=int, default=10)
args = parser.parse_args()
run, _ = train_with_defaults(args.out, "pick-place")
data = collect_demonstrations(args.out, "pick-place")
assessment = run_deftly("eval", run, "--data", data)["assessment"]
exported = run.with_suffix(".onnx")
plugin = run.with_suffix(".lerobot")
if not plugin.exists():
    run_deftly("export", run, "--out", exported, "--prefix")
    run_timed([args.lerobot / "bin/python", "-m", "lerobot_policy_deftly", exported, plugin])


def run_episode(episode, *options):
    arguments = (sys.executable, "so101/pick-place", TEST_SEED, episode, f"--policy.path={plugin}", "--fps=30")
    return run_lerobot_script(args.lerobot, "simulated_so101.py", *arguments, "--policy.realtime=false", *options)


if run_episode(0, "--policy.dry_run=true")["steps"]:
    sys.exit("The dry run commanded the arm.")
success_count = sum(run_episode(episode)["success"] for episode in range(args.episodes))
row = (assessment["verdict"], args.episodes, format_rate(success_count, args.episodes))
write_table("so101_guide", ["Verdict", "Episodes", "Success under `lerobot-rollout`"], [row], lerobot=args.lerobot)
