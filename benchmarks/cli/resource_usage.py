"""Time and peak memory of every command and Python call, including start-up. Requires an idle machine."""

import os
import shutil
import sys

from benchmarks.cli.workloads import INPUT_SIZES, build_workloads, prepare_inputs
from benchmarks.common import DEFTLY_COMMAND, build_parser, run_timed, write_table

SIZES = ["small", "large"]
PYTHON_CALLS = {
    "open_dataset": ("rows", "deftly.open_dataset(inputs / 'rows')[3]['action']"),
    "WindowLoader": ("rows", "deftly.WindowLoader(deftly.open_dataset(inputs / 'rows'), ['state']).sample(64, rng)"),
    "load, act": ("network", "deftly.load(inputs / 'reach', guard=False).act({'state': np.zeros(39)})"),
    "Server, connect": (
        "network",
        "with deftly.Server(deftly.load(inputs / 'reach'), port=0, guard=False) as server:"
        " deftly.connect(server.address, guard=False).act({'state': np.zeros(39)})",
    ),
    "steer": (
        "network",
        "deftly.steer(inputs / 'reach', fixed_actions={0: [0, 0.5, 0, 0]}, guard=False).act({'state': np.zeros(39)})",
    ),
    "log_likelihood": (
        "network",
        "deftly.log_likelihood(inputs / 'reach', {'state': np.zeros((1, 2, 39))}, np.zeros((1, 16, 4)))",
    ),
    "constrain": (
        "rows",
        "deftly.constrain(inputs / 'arm', 'state[0:2]', max_step=1, guard=False).act({'state': np.zeros(14)})",
    ),
    "farthest_points": ("cloud", "deftly.farthest_points(np.load(inputs / 'cloud.npy'), 1024)"),
}
SETUP_CODE = """import deftly, pathlib, sys, numpy as np
inputs = pathlib.Path(sys.argv[1])
rng = np.random.default_rng(0)
"""

parser = build_parser(__doc__)
parser.add_argument("--only", nargs="+", help="workload names; a subset writes no results file")
parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES, help="a subset writes no results file")
args = parser.parse_args()
root_directory = args.out.resolve() / "commands"
scratch_directory = root_directory / "scratch"
rows = {}
for size in args.sizes:
    input_directory = root_directory / size
    os.environ.pop("DEFTLY_CACHE", None)
    prepare_inputs(input_directory, size == "large")
    os.environ["DEFTLY_CACHE"] = str(scratch_directory / "cache")
    workloads = build_workloads(input_directory, scratch_directory, size == "large")
    jobs = {name: (input_kind, [*DEFTLY_COMMAND, *arguments]) for name, (input_kind, arguments) in workloads.items()}
    for name, (input_kind, code) in PYTHON_CALLS.items():
        jobs[name] = (input_kind, [sys.executable, "-c", SETUP_CODE + code, input_directory])
    for name, (input_kind, command) in jobs.items():
        if name in (args.only or jobs) and (size == "small" or input_kind):
            shutil.rmtree(scratch_directory, ignore_errors=True)
            for run_name in ("arm", "reach"):  # Some commands write to the run, so each gets a new copy.
                run_copy = shutil.copytree(input_directory / run_name, scratch_directory / run_name)
                command = [run_copy if argument == input_directory / run_name else argument for argument in command]
            _, seconds, memory = run_timed(command)
            row = rows.setdefault(name, [f"`{name}`", input_kind, "", ""])
            row[2 + SIZES.index(size)] = f"{seconds:.1f} s, {memory:.2f} GB"
            print(*row, file=sys.stderr)
is_complete = not args.only and args.sizes == SIZES
size_rows = [(input_kind, *sizes) for input_kind, sizes in INPUT_SIZES.items()]
write_table("command_inputs", ["Input", "Small", "Large"], size_rows, save=is_complete)
write_table("command_resources", ["Command or call", "Input", "Small", "Large"], rows.values(), save=is_complete)
