"""Shared code of the benchmarks, which run from the repository root as ``python -m benchmarks.AREA.NAME``.

A benchmark caches its runs under --out, so that it can resume. It writes each documented table to results/NAME.json,
from which docs/write_tables.py generates the tables of the docs.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import deftly
from deftly.devices import get_usable_core_count
from deftly.files import write_bytes
from deftly_runtime.trials import wilson_interval

DEFTLY_COMMAND = [sys.executable, "-m", "deftly"]
RESULTS_DIRECTORY = Path(__file__).with_name("results")
LEROBOT_SCRIPT_DIRECTORY = Path(__file__).with_name("lerobot_env")

# The simulated Panda and its work cell are modules of the examples, which import each other as top-level modules.
sys.path.append(str(Path(__file__).parents[1] / "examples"))


def build_parser(description, *path_arguments, lerobot=False):
    """Return a parser with --out, the positional `path_arguments`, and --lerobot if `lerobot` is true."""
    parser = argparse.ArgumentParser(description=description)
    for name in path_arguments:
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="directory of the cached runs")
    if lerobot:
        parser.add_argument("--lerobot", type=Path, required=True, help="a virtual environment with LeRobot 0.7")
    return parser


def run_timed(command):
    """Run `command`; return its standard output, wall-clock seconds and the largest process's peak memory in GB."""
    # Importing deftly sets GOMP_SPINCOUNT, which the measured process must not inherit.
    environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    start_time = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Command failed: {command}")
    return output, time.perf_counter() - start_time, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def run_deftly(*arguments):
    """Run a deftly command; return its JSON output, with `wall_seconds` and `peak_memory_gb` added."""
    output, seconds, memory = run_timed([*DEFTLY_COMMAND, *arguments, "--json"])
    return json.loads(output) | {"wall_seconds": seconds, "peak_memory_gb": memory}


def run_lerobot_script(environment, script_name, *arguments):
    """Run a script of lerobot_env/ in the virtual `environment`, and return its last line of output, as JSON."""
    output = run_timed([environment / "bin/python", LEROBOT_SCRIPT_DIRECTORY / script_name, *arguments])[0]
    return json.loads(output.splitlines()[-1])


def load_or_compute(path, compute):
    """Return the JSON value at `path`. If the file does not exist, first write the result of `compute()` to it."""
    if not path.exists():
        write_bytes(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())


def run_deftly_cached(cache_path, *arguments):
    return load_or_compute(cache_path, lambda: run_deftly(*arguments))


def evaluate_cached(run, env, episodes, seed, **options):
    """Return the result of `deftly.evaluate` as a dictionary, cached in the directory `run`."""
    name = "-".join(map(str, [getattr(env, "name", env), episodes, seed, *options.items()])).replace("/", "-")
    keywords = {"episodes": episodes, "seed": seed, "report": False} | options
    return load_or_compute(Path(run) / f"{name}.json", lambda: asdict(deftly.evaluate(run, env, **keywords)))


def format_rate(success_count, trial_count):
    """Format a success rate as a percentage with its 95% Wilson interval."""
    low, high = wilson_interval(success_count, trial_count)
    return f"{100 * success_count / trial_count:.1f}% ({100 * low:.1f}–{100 * high:.1f})"


def format_success(*results):
    """Format the pooled success rate of `results`, which have the keys `successes` and `episodes`."""
    return format_rate(*(sum(result[key] for result in results) for key in ("successes", "episodes")))


def format_score(*results):
    return f"{sum(result['score'] for result in results) / len(results):.3f}"


def format_latency(result):
    return f"{result['latency_ms']['p50']:.2f} ms"


def describe_hardware():
    cpu_info = Path("/proc/cpuinfo")
    match = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    return f"{match[1] if match else platform.machine()}; usable cores: {get_usable_core_count()}"


def get_versions(lerobot_environment):
    versions = {"python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("deftly", "torch", "numpy", "onnxruntime")}
    if lerobot_environment:
        search_path = list(map(str, lerobot_environment.glob("lib/python*/site-packages")))
        versions["lerobot"] = next(iter(metadata.distributions(name="lerobot", path=search_path))).version
    return versions


def print_table(columns, rows):
    """Print a Markdown table."""
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def write_table(name, columns, rows, *, lerobot=None, save=True):
    """Print a table as Markdown, and write it atomically with the command, the hardware and the library versions.

    Args:
        name: The stem of the file in `RESULTS_DIRECTORY`, and the name in the table's marker in the docs.
        columns: The column headings.
        rows: An iterable of rows, each with one cell per column. Cells are stored as strings.
        lerobot: The virtual environment of a comparison with LeRobot, whose version is recorded too.
        save: False only prints, for a run that does not measure what the documented table shows.
    """
    rows = [list(map(str, row)) for row in rows]
    print_table(columns, rows)
    if save:
        # An absolute path is specific to one machine, so only its last component is recorded.
        arguments = [
            Path(argument).name if Path(argument).is_absolute() else argument for argument in sys.orig_argv[1:]
        ]
        table = {
            "command": shlex.join(["python", *arguments]),
            "hardware": describe_hardware(),
            "versions": get_versions(lerobot),
            "columns": columns,
            "rows": rows,
        }
        write_bytes(RESULTS_DIRECTORY / f"{name}.json", f"{json.dumps(table, indent=1, ensure_ascii=False)}\n".encode())
