"""Log messages and progress bars. They go to standard error, so that standard output contains only results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from deftly.devices import is_main_process
from deftly.errors import escape_control_characters

# Markup is disabled, because paths and feature names such as `state[0:2]` contain brackets.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not is_main_process())


def log_message(message: str) -> None:
    """Print `message` to standard error, in the main process only."""
    console.print(escape_control_characters(message))


@contextmanager
def track_progress(label: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Show a progress bar, and yield ``update_progress(completed, status="")``.

    If standard error is not a terminal or a notebook, a line is logged every ten seconds instead.
    """
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
    )
    is_interactive = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, disable=not is_interactive, refresh_per_second=2) as progress:
        task_id = progress.add_task(escape_control_characters(label), total=total, completed=completed, status="")
        last_log_time = time.monotonic()

        def update_progress(completed: int, status: str = "") -> None:
            nonlocal last_log_time
            progress.update(task_id, completed=completed, status=status)
            if not is_interactive and (completed == total or time.monotonic() - last_log_time > 10):
                last_log_time = time.monotonic()
                seconds = progress.tasks[0].time_remaining
                parts = [f"{label} {completed}/{total}", status, f"{seconds} s remaining" if seconds else ""]
                log_message(", ".join(filter(None, parts)))

        yield update_progress
