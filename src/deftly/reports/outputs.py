"""The names of the commands' output files, and their removal when a command fails."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from deftly.errors import InputError

OUTPUT_FILES = {
    "plan": {"file": "plan.json", "report": "plan.html"},
    "grasp": {"file": "grasps.json", "picture": "grasps.png", "report": "grasps.html"},
    "arrange": {"file": "arrangement.json", "picture": "arrangement.png"},
}


def get_output_paths(command: str, output_directory: Path) -> dict[str, Path]:
    """Return the paths that `command` writes, by their key in its JSON result."""
    return {key: output_directory / name for key, name in OUTPUT_FILES[command].items()}


@contextmanager
def replace_outputs(paths: Collection[Path], arguments: Iterable[object]) -> Iterator[None]:
    """Delete `paths` before the block writes them, and again if it raises.

    Args:
        paths: The files that the block writes. No other file is deleted.
        arguments: The caller's inputs. Those that are paths are never deleted.

    Raises:
        InputError: One of `paths` is an input.
    """
    # Unlike Path.exists, os.path.exists accepts any text, such as a prompt longer than a file name.
    inputs = [os.path.expanduser(value) for value in arguments if isinstance(value, str | os.PathLike)]  # noqa: PTH111
    input_files = [Path(name) for name in inputs if os.path.exists(name)]  # noqa: PTH110
    conflicts = [path for path in paths if path.exists() and any(map(path.samefile, input_files))]

    def delete_outputs() -> None:
        for path in paths:
            if path not in conflicts:
                path.unlink(missing_ok=True)

    delete_outputs()
    if conflicts:
        raise InputError(f"{conflicts[0]} is an input, which deftly never changes. Choose another --out.")
    try:
        yield
    except BaseException:
        delete_outputs()
        raise
