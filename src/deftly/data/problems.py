"""The kinds and locations of problems in a dataset."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deftly.errors import InputError, require

ProblemKind = Literal[
    "non_finite",
    "missing_video",
    "truncated_video",
    "black_video",
    "frozen_video",
    "unreadable",
    "false_metadata",
    "empty_episode",
    "dropped_frames",
    "idle",
    "constant_dimension",
    "jump",
    "action_copies_state",
    "left_out",
    "task_change",
]
FAULT_KINDS: set[ProblemKind] = {
    "non_finite",
    "missing_video",
    "truncated_video",
    "black_video",
    "dropped_frames",
    "jump",
}
"""Those that make a single episode unfit for training."""


@dataclass(frozen=True)
class Problem:
    """A defect in a dataset. `episode` is an index into the dataset, and `frame` an index within that episode."""

    kind: ProblemKind
    message: str
    key: str | None = None
    episode: int | None = None
    frame: int | None = None

    def __str__(self) -> str:
        location = [repr(self.key)] * (self.key is not None)
        location += [
            f"{name} {value}" for name, value in (("episode", self.episode), ("frame", self.frame)) if value is not None
        ]
        return f"{', '.join(location)}: {self.message}" if location else self.message


class DataError(InputError):
    """Raised for a `Problem` that prevents the requested operation."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem


def create_missing_video_problem(path: Path, key: str, episode: int) -> Problem:
    message = f"{path} is missing. Restore it, or exclude the episode with --episodes or the camera with --obs."
    return Problem("missing_video", message, key, episode)


def require_downloaded(path: Path) -> None:
    """Raise `InputError` if `path` is a Git LFS pointer in place of a file's content."""
    if path.is_file() and path.stat().st_size < 1024 and os.access(path, os.R_OK):
        require(
            not path.read_bytes().startswith(b"version https://git-lfs"),
            f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.",
        )


def summarize_problems(problems: Iterable[Problem], each: int = 3) -> list[tuple[str, str]]:
    """Return rows of a kind and a message, with at most `each` rows per kind and feature."""
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.kind, problem.key].append(str(problem))
    rows = []
    for (kind, _), texts in groups.items():
        if len(texts) > each:
            texts = [*texts[: each - 1], f"{texts[each - 1]} (and {len(texts) - each} more of this kind)"]
        rows += [(kind.replace("_", " "), text) for text in texts]
    return rows
