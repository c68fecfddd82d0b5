"""Resolves ``--exclude`` to episode indices."""

import re
from collections.abc import Sequence
from typing import get_args

from deftly.data.dataset import Dataset
from deftly.data.inspection import find_problems
from deftly.data.mixture import select_episodes
from deftly.data.problems import ProblemKind
from deftly.errors import require, require_choice

VIDEO_KINDS = {"missing_video", "truncated_video", "black_video", "frozen_video", "unreadable"}
"""Only decoding every video finds all problems of these kinds."""


def find_excluded_episodes(data: Dataset, entries: tuple[str, ...]) -> frozenset[int]:
    """Return the episodes that `entries` name: indices, ranges, masks, or the kinds of problems that they have.

    Raises:
        InputError: If an entry is none of these, or names a problem that affects the whole dataset.
    """
    ranges = [entry for entry in entries if entry in data.masks or re.fullmatch(r"[\d:, -]+", entry)]
    episodes = {episode for entry in ranges for episode in select_episodes(data, entry)}
    kinds = [re.sub("[ -]", "_", entry) for entry in entries if entry not in ranges]
    return frozenset(episodes | _find_episodes_with_problems(data, kinds))


def _find_episodes_with_problems(data: Dataset, kinds: Sequence[str]) -> set[int]:
    for kind in kinds:
        require_choice("kind of problem", kind, get_args(ProblemKind))
    episodes = set()
    for problem in find_problems(data, video=bool(VIDEO_KINDS.intersection(kinds))) if kinds else ():
        if problem.kind in kinds:
            require(problem.episode is not None, f"--exclude {problem.kind} selects no single episode: {problem}")
            episodes.add(problem.episode or 0)
    return episodes
