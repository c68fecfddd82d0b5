"""A log of trials on a real robot, and their success rates."""

import errno
import json
import math
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from deftly_runtime.errors import InputError, require

Z95 = 1.959964
VERSION = 1


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval, which remains valid at success rates of 0% and 100%."""
    center = successes + Z95**2 / 2
    half_width = Z95 * math.sqrt(successes * (trials - successes) / trials + Z95**2 / 4)
    low = (center - half_width) / (trials + Z95**2)
    high = (center + half_width) / (trials + Z95**2)
    return (low if successes else 0.0), (high if successes < trials else 1.0)


@dataclass(frozen=True)
class Tally:
    episodes: int
    successes: int
    success_rate: float
    success_interval: tuple[float, float]

    @classmethod
    def of(cls, successes: int, episodes: int) -> "Tally":
        return cls(episodes, successes, successes / episodes, wilson_interval(successes, episodes))

    def __str__(self) -> str:
        low, high = self.success_interval
        return f"{self.success_rate:.1%} ({self.successes} of {self.episodes}; 95% interval {low:.1%} to {high:.1%})"


class Trials:
    """An append-only JSON Lines file at `path`, with one line per trial."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def add(self, success: bool, *, policy: str = "", note: str = "") -> None:
        """Append one trial.

        Args:
            success: The outcome.
            policy: A label, by which `summary` groups trials.
            note: Free text.

        Raises:
            InputError: `success` is not a bool, or the file is not a trial log.
        """
        require(isinstance(success, bool | np.bool_), f"success must be True or False, not {success!r}.")
        self.read()  # raises if the file is not a trial log
        timestamp = datetime.now(UTC).isoformat(timespec="seconds")
        row = {"version": VERSION, "time": timestamp, "success": bool(success), "policy": policy, "note": note}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b", buffering=0) as file:
            file.seek(max((end := file.tell()) - 1, 0))
            line = b"\n" * (file.read() not in (b"", b"\n")) + json.dumps(row).encode() + b"\n"
            if file.write(line) < len(line):  # a partial line would corrupt the log
                file.truncate(end)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))
            os.fsync(file.fileno())

    def read(self) -> list[dict[str, Any]]:
        """Return the trials, oldest first. An invalid line raises `InputError`."""
        rows = []
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        for line_number, line in enumerate(lines, start=1):
            try:
                rows += [json.loads(line)] if line.strip() else []
                require(not rows or (isinstance(rows[-1]["success"], bool) and rows[-1]["version"] == VERSION), "")
            except (ValueError, TypeError, KeyError, RecursionError):
                raise InputError(f"Line {line_number} of {self.path} is not a trial of version {VERSION}.") from None
        return rows

    def summary(self) -> dict[str, Tally]:
        """Return the success rate and its 95% interval for each policy label."""
        outcomes: dict[str, list[bool]] = {}
        for row in self.read():
            outcomes.setdefault(str(row.get("policy", "")), []).append(row["success"])
        return {label: Tally.of(sum(successes), len(successes)) for label, successes in outcomes.items()}
