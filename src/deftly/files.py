"""Atomic file writes: a killed process or a full disk leaves the old file or the new file, never a partial one."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from deftly.errors import InputError, require

StrPath = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
LOCK_FILENAME = ".lock"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a unique path in the directory of `path`, and rename that file to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def lock_directory(directory: Path) -> filelock.BaseFileLock:
    """Acquire and return the write lock of `directory`, and delete the partial files of a killed process.

    Raises:
        InputError: If another process holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / LOCK_FILENAME, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is writing {directory}. Wait for it, or stop it.") from None
    for partial_file in directory.rglob(f".*{PARTIAL_SUFFIX}"):
        partial_file.unlink()
    return lock


def require_outside(
    path: StrPath, directories: Iterable[Path], description: str, hint: str = "Choose another --out."
) -> None:
    """Raise `InputError` if `path` is inside one of the read-only `directories`, which `description` names."""
    for directory in directories:
        is_inside = Path(path).expanduser().resolve().is_relative_to(directory.resolve())
        require(not is_inside, f"{path} is inside {description}, which deftly never changes. {hint}")


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, and flush it to disk."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1, allow_nan=False).encode())


def compute_file_digest(path: Path) -> str:
    """Return the first 16 hexadecimal digits of the file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
