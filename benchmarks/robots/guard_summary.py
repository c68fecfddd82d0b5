"""Run `guard_cases` in deftly's environment and, for the plugin, in LeRobot's, and tabulate the outcomes."""

import json
import sys
from pathlib import Path

from benchmarks.common import build_parser, run_timed, write_table

args = build_parser(__doc__, lerobot=True).parse_args()
script_path = Path(__file__).with_name("guard_cases.py")
commands = [
    [sys.executable, script_path],
    [args.lerobot / "bin/python", script_path, "--paths", "plugin", "--cases", 1000, "--first-seed", 2_000_000],
]
case_counts = [item for command in commands for item in json.loads(run_timed(command)[0])["cases"].items()]
case_count = sum(count for _, count in case_counts)
driven_count = sum(count for outcome, count in case_counts if outcome.endswith("driven"))
# guard_cases exits with a non-zero status after any violation, and `run_timed` then exits too.
write_table(
    "guard",
    ["Cases", "Executed", "Rejected before any motion", "Steps beyond a limit", "Motion during a hold"],
    [(f"{case_count:,}", f"{driven_count:,}", f"{case_count - driven_count:,}", 0, 0)],
    lerobot=args.lerobot,
)
