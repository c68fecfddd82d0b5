"""The quickstart, from the command to its report. Requires an idle machine."""

import tempfile

from benchmarks.common import build_parser, format_success, run_deftly, write_table

parser = build_parser(__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
rows = []
for seed in parser.parse_args().seeds:
    with tempfile.TemporaryDirectory() as directory:
        result = run_deftly("quickstart", "--out", directory, "--seed", seed)
    rows.append((seed, f"{result['wall_seconds']:.0f} s", format_success(result), result["starts_seen_in_training"]))
write_table("quickstart", ["Seed", "Time", "Success, 100 episodes", "Initial states seen in training"], rows)
