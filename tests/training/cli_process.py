"""Runs commands in processes that a test can kill. They fork from a server that has imported torch only once."""

import gc
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest

from deftly.cli.main import run

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED_MODULES = (
    "cli.commands",
    "evaluation.report",
    "models.encoders.preview",
    "policies.diffusion",
    "training.trainer",
)
_CONTEXT.set_forkserver_preload(["pytest", "torch._dynamo", *(f"deftly.{name}" for name in _PRELOADED_MODULES)])


def format_flags(options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def start_command(arguments, *, environment=None, stdout_path=None, kill_in_write=None):
    """Start a command, which writes no report and compiles no real graph, and return its `Process`.

    Args:
        kill_in_write: ``(suffix, count)``. The process receives SIGKILL in its `count`-th write of a file whose name
            ends in `suffix`, with half of the file written.
    """
    arguments = (list(map(str, arguments)), dict(os.environ) | (environment or {}), stdout_path, kill_in_write)
    process = _CONTEXT.Process(target=_run_command, args=arguments, daemon=True)
    process.start()
    return process


def wait_for_exit_code(process):
    process.join(timeout=120)
    return process.exitcode


def _run_command(arguments, environment, stdout_path, kill_in_write):
    os.environ.update(environment)
    gc.freeze()  # a collection would copy every page that the server's objects occupy
    patch = pytest.MonkeyPatch()
    patch.setattr("deftly.inference.graphs.trace_policy", lambda source: b"not a graph")
    patch.setattr("deftly.algorithms.run_writer.load_for_data", lambda *_: ())
    patch.setattr("deftly.algorithms.run_writer.sample_modes", lambda *_: [])
    patch.setattr("deftly.evaluation.report.write_report", lambda run: None)
    if stdout_path:
        patch.setattr(sys, "stdout", stdout_path.open("w"))
    if kill_in_write:
        patch.setattr(Path, "replace", _build_killing_replace(*kill_in_write))
    sys.exit(run(arguments))


def _build_killing_replace(suffix, count):
    original_replace = Path.replace

    def replace(temporary_path, path):
        nonlocal count
        count -= path.name.endswith(suffix)
        if not count:
            os.truncate(temporary_path, temporary_path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        original_replace(temporary_path, path)

    return replace
