"""`pusht-state` in this checkout and in an earlier one, alternately. Requires an idle machine."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import DEFTLY_COMMAND, build_parser, format_rate, run_deftly_cached, run_timed, write_table

LATENCY_PROGRAM = """
import json, sys, time, numpy, deftly
policy = deftly.load(sys.argv[1])
times = []
for state in numpy.random.default_rng(0).uniform(0, [512, 512, 512, 512, 6], (20_000, 5)):
    start_time = time.perf_counter()
    policy.act({"state": state})
    times.append(time.perf_counter() - start_time)
print(json.dumps(1000 * numpy.median(times[:: policy.spec.n_executed])))
"""
STARTUP_PROGRAM = "import sys, deftly; deftly.load(sys.argv[1]).act({'state': [150, 300, 250, 240, 0.5]})"
REPEAT_COUNT = 5

parser = build_parser(__doc__, "data", "baseline")
parser.add_argument("--episodes", type=int, default=500)
args = parser.parse_args()
checkouts = {"Baseline": args.baseline.resolve(), "This checkout": Path(__file__).parents[2]}


def select_checkout(name):
    """Make child processes import that checkout, and return its run directory."""
    os.environ["PYTHONPATH"] = os.pathsep.join(str(checkouts[name] / path) for path in ("src", "packages/runtime/src"))
    return args.out / f"regression-{list(checkouts).index(name)}"


cells = {}
for name in checkouts:
    run = select_checkout(name)
    training = run_deftly_cached(run.with_suffix(".json"), "train", args.data, "--recipe", "pusht-state", "--out", run)
    flags = ["--env", "pusht", "--episodes", args.episodes, "--no-report"]
    evaluation = run_deftly_cached(run.with_suffix(".eval.json"), "eval", run, *flags)
    success = f"{format_rate(evaluation['successes'], args.episodes)} of {args.episodes}"
    cells[name] = [success, f"{training['seconds']:.1f} s", f"{training['wall_seconds']:.1f} s"]

# The machine's speed drifts between two full runs, so a short run of each also goes at the same time, on one thread.
with tempfile.TemporaryDirectory() as directory:
    processes = {}
    for name in checkouts:
        out = Path(directory, select_checkout(name).name)
        command = [*DEFTLY_COMMAND, "train", args.data, "--recipe", "pusht-state", "--steps", "300", "--out", out]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        processes[name] = subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, env=environment)
    for name, process in processes.items():
        cells[name].append(f"{json.loads(process.communicate()[0])['seconds']:.1f} s")

samples = {name: [] for name in checkouts}
for _ in range(REPEAT_COUNT):
    for name in checkouts:
        run = select_checkout(name)
        latency = json.loads(run_timed([sys.executable, "-c", LATENCY_PROGRAM, run])[0])
        commands = (
            [sys.executable, "-c", STARTUP_PROGRAM, run],
            [*DEFTLY_COMMAND, "--help"],
            [*DEFTLY_COMMAND, "train", "--help"],
        )
        samples[name].append([latency, *(run_timed(command)[1] for command in commands)])
for name in checkouts:
    latency, *seconds = map(statistics.median, zip(*samples[name], strict=True))
    cells[name] += [f"{latency:.3f} ms", *(f"{value:.3f} s" for value in seconds)]

write_table(
    "regression",
    [
        "Code",
        "Success",
        "Training loop",
        "`train`",
        "300 steps, concurrently",
        "Chunk",
        "Load and act",
        "`--help`",
        "`train --help`",
    ],
    [[name, *row] for name, row in cells.items()],
)
