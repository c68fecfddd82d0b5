"""The `deftly` entry point: parses arguments, runs the command, prints its result, and formats errors."""

import argparse
import atexit
import gc
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from itertools import groupby, zip_longest
from typing import Any

import deftly
from deftly.devices import is_main_process
from deftly.errors import DeftlyError, InputError, escape_control_characters, require

COMMAND_SUMMARIES = {
    "quickstart": "Collect Meta-World demonstrations, train a policy and evaluate it. Needs no download.",
    "collect": "Record a scripted expert's demonstrations, noisy episodes or play data, with rewards.",
    "inspect": "Summarize a dataset and report its problems.",
    "convert": "Convert a dataset to LeRobot v3.0.",
    "augment": "Augment a dataset with inpainted images, recovery episodes or hindsight goals.",
    "cache": "List, fill or clear the cache of decoded camera frames.",
    "train": "Train a policy on demonstrations. Repeat the command to resume.",
    "eval": "Evaluate a policy in a simulator or on held-out episodes, and add the result to its report.",
    "suite": "Collect, train and evaluate on each task of a suite.",
    "compare": "Compare samplers and step counts in a simulator, and recommend one.",
    "configure": "Show or change a run's sampling and execution options, without retraining.",
    "distill": "Distill a trained policy into a one-step policy.",
    "finetune": "Fine-tune a policy in a simulator or on new demonstrations. Repeat the command to resume.",
    "compose": "Compose several policies into one that samples from them jointly.",
    "export": "Export a policy as one ONNX file, for deftly-runtime.",
    "serve": "Serve a policy over openpi's websocket protocol.",
    "dry-run": "Compare a new recording from the robot with a policy's training data.",
    "trials": "Log trials on a real robot, and report the success rate with its confidence interval.",
    "grasp": "Rank 6-DoF grasps on a point cloud, a mesh or a depth image.",
    "reconstruct": "Complete object shapes from one depth image, and propose the next view.",
    "arrange": "Compute target poses and a move order for objects from an instruction.",
    "train-grasper": "Train a grasper for another gripper, method or set of meshes.",
    "plan": "Plan a collision-checked, time-parameterized trajectory for an arm.",
    "train-planner": "Train a planner's prior for a robot and its scenes.",
}
# These indicate an invalid path argument, as opposed to a system failure.
_PATH_ERRORS = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
_received_signals: list[int] = []


def _handle_signal(signal_number: int, frame: object) -> None:
    """Record the signal, because libraries such as torch's exporter convert KeyboardInterrupt to other exceptions."""
    _received_signals.append(signal_number)
    raise KeyboardInterrupt


def _parse_command(arguments: Sequence[str]) -> Any:
    require(
        arguments[0] != "teach", "deftly teach RUN DATA has been renamed to deftly finetune RUN --data DATA --out RUN2."
    )
    parser = argparse.ArgumentParser("deftly", description="Diffusion policies for robot manipulation.")
    parser.add_argument("--version", action="version", version=deftly.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMAND_SUMMARIES.items():
        subparsers.add_parser(name, help=summary)
    name = parser.parse_args(arguments[:1]).command
    from deftly.cli.commands import parse_command  # not needed for `deftly --help`

    return parse_command(name, COMMAND_SUMMARIES[name], arguments[1:])


def _format_table(rows: Sequence[tuple[str, ...]]) -> str:
    """Pad every cell except each row's last to its column's width. A row with one cell starts a new table."""
    lines = []
    for _, group in groupby(rows, lambda row: len(row) == 1):
        table = list(group)
        widths = [max(map(len, column)) for column in zip_longest(*(row[:-1] for row in table), fillvalue="")]
        lines += ["  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in table]
    return escape_control_characters("\n".join(lines))


def run(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`, which excludes the program name.

    Returns:
        The exit status: 0 on success, 2 for invalid input, 130 for SIGINT, 143 for SIGTERM, and 1 for other failures.
    """
    try:
        command = _parse_command(arguments or ["--help"])
        with redirect_stdout(sys.stderr):  # standard output is reserved for the result
            result, rows = command()
    except (DeftlyError, OSError) as error:
        if (partial_result := getattr(error, "result", None)) is not None and command.json:
            print(json.dumps(partial_result))
        print(escape_control_characters(f"Error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, (InputError, *_PATH_ERRORS)) else 1
    except SystemExit as exit_request:  # raised by the parsers after help or a usage error
        return int(exit_request.code or 0)
    except (KeyboardInterrupt, Exception) as error:
        if not (_received_signals or isinstance(error, KeyboardInterrupt)):
            raise
        print("Interrupted. Repeat the command to resume.", file=sys.stderr)
        return 128 + (_received_signals[0] if _received_signals else signal.SIGINT)
    if is_main_process():
        print(json.dumps(result) if command.json else _format_table(rows), flush=True)
    return 0


def _exit_without_finalizing(exit_statuses: list[int]) -> None:
    """Exit as the last atexit handler. Finalizing torch's objects takes two seconds, and some bindings report leaks."""
    if exit_statuses:  # after an uncaught exception, the interpreter exits normally
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(exit_statuses[0])


def main() -> None:
    gc.set_threshold(10_000)  # importing torch creates a million objects, which makes cycle detection slow
    exit_statuses: list[int] = []
    atexit.register(_exit_without_finalizing, exit_statuses)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores SIGINT
        signal.signal(signal.SIGINT, _handle_signal)
    signal.signal(signal.SIGTERM, _handle_signal)  # sent by systemd and container runtimes
    exit_statuses.append(run(sys.argv[1:]))
    sys.exit(exit_statuses[0])
