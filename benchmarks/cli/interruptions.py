"""Interrupt every long command with SIGINT, SIGKILL and a full disk, then compare its output with a clean run's.

Inputs are mounted read-only, and every path has spaces and non-ASCII characters. Requires Linux with user namespaces.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np

from benchmarks.cli.workloads import build_workloads, prepare_inputs
from benchmarks.common import DEFTLY_COMMAND, build_parser, print_table

LONG_WORKLOADS = [
    *("collect", "inspect", "convert", "augment", "cache", "train", "suite", "distill", "finetune --data"),
    *("finetune --env", "compose", "export", "eval --env", "compare", "train-grasper", "train-planner"),
]
DETERMINISTIC_SUFFIXES = (".safetensors", ".parquet", ".npy", ".onnx")
"""Files of these types contain no timestamp or path."""
parser = build_parser(__doc__)
parser.add_argument("--only", nargs="+", default=LONG_WORKLOADS)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--in-namespace", action="store_true", help="internal: set when the script re-executes itself")
args = parser.parse_args()
rng = np.random.default_rng(args.seed)
root_directory = args.out.resolve() / "mes démos [1]"
input_directory = root_directory / "entrées lues"
output_directory = root_directory / "disque plein"
if not args.in_namespace:
    prepare_inputs(input_directory, large=False)
    os.execvp(
        "unshare", ["unshare", "--map-root-user", "--mount", sys.executable, *sys.orig_argv[1:], "--in-namespace"]
    )


def run_mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def run_command(arguments, stop_signal=None, timeout=None):
    """Return the exit status and standard error. After `timeout`, signal the process group, as a terminal does."""
    process = subprocess.Popen(
        [*DEFTLY_COMMAND, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        stderr = process.communicate(timeout=timeout)[1]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, stop_signal)
        stderr = process.communicate(timeout=60)[1]
    return process.returncode, stderr


def classify_exit(outcome, expected_status, expected_message):
    status, stderr = outcome
    if status == 0 and "Traceback" not in stderr:
        return "already finished"
    if status == expected_status and expected_message in stderr and "Traceback" not in stderr:
        return "clean"
    print(stderr[-3000:], file=sys.stderr)
    return f"**status {status}**"


def hash_outputs():
    """Map each output file to its SHA-256 digest, or to False if its content is not deterministic."""
    paths = [path for path in output_directory.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {
        path: path.suffix in DETERMINISTIC_SUFFIXES and hashlib.sha256(path.read_bytes()).digest() for path in paths
    }


def clear_outputs():
    for path in output_directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def measure_workload(name, arguments):
    clear_outputs()
    start_time = time.monotonic()
    status, stderr = run_command(arguments)
    assert status == 0, stderr
    seconds = time.monotonic() - start_time
    expected = hash_outputs()
    output_bytes = shutil.disk_usage(output_directory).used
    clear_outputs()

    row = [f"`{name}`"]
    outcome = run_command(arguments, signal.SIGINT, rng.uniform(0.2, 0.5) * seconds)
    row.append(classify_exit(outcome, 130, "Interrupted"))
    outcome = run_command(arguments, signal.SIGKILL, rng.uniform(0.3, 0.7) * seconds)
    row.append(classify_exit(outcome, -signal.SIGKILL, ""))

    used_bytes = shutil.disk_usage(output_directory).used
    capacity = used_bytes + max(int(rng.uniform(0, 0.8) * (output_bytes - used_bytes)), 1)
    run_mount("-o", f"remount,size={capacity}", output_directory)
    expected_message = "is free" if name == "cache" else "No space left"
    row.append(classify_exit(run_command(arguments), 1, expected_message) if output_bytes else "writes nothing")
    run_mount("-o", "remount,size=4g", output_directory)

    status, stderr = run_command(arguments)
    actual = hash_outputs()
    mismatches = sorted({path.name for path in expected | actual if expected.get(path) != actual.get(path)})
    if status:
        row.append(f"**{stderr[-300:]}**")
    else:
        row.append(f"differs in {', '.join(mismatches)}" if mismatches else "identical")
    print(*row, sep=" | ", file=sys.stderr)
    return row


output_directory.mkdir(exist_ok=True)
run_mount("-t", "tmpfs", "-o", "size=4g", "tmpfs", output_directory)
run_mount("--bind", "-o", "ro", input_directory, input_directory)
os.environ["DEFTLY_CACHE"] = str(output_directory / "cache")
workloads = build_workloads(input_directory, output_directory, large=False)
for name in ("train", "distill", "finetune --data"):
    workloads[name][1].extend(["--checkpoint-seconds", 0.5])
rows = [measure_workload(name, workloads[name][1]) for name in args.only]
print_table(["Command", "SIGINT", "SIGKILL", "Full disk", "Result"], rows)
