"""Splits the rows of one CSV file into episodes."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from deftly.data.formats.csv_tables import Table
from deftly.data.formats.flat_arrays import END_FLAGS
from deftly.data.keys import EPISODE_NAME, STEP_NAME
from deftly.errors import require


def fill_forward(cells: Sequence[str]) -> list[str]:
    """Fill empty cells with the previous value, as merged cells require. Leading ones get the first value."""
    first_value = next(filter(None, cells), "")
    return list(accumulate(cells, lambda previous, cell: cell or previous, initial=first_value))[1:]


def _find_id_changes(path: Path, table: Table) -> list[int] | None:
    """Return the rows at which the episode columns change, or None if there is no such column."""
    names = [name for name in table.text_columns if re.fullmatch(EPISODE_NAME, name.lower())]
    if not names:
        return None
    ids = list(zip(*(fill_forward(table.text_columns[name]) for name in names), strict=True))
    starts = [row for row in range(1, len(ids)) if ids[row] != ids[row - 1]]
    seen_ids = {ids[0]}
    for row in starts:
        require(
            ids[row] not in seen_ids,
            f"{path}, line {table.line_numbers[row]}, column {names[0]!r}: episode {ids[row][0]!r} continues after "
            "another episode. Sort the rows by episode and then by time, or give each episode its own number.",
        )
        seen_ids.add(ids[row])
    return starts


def find_episode_rows(path: Path, table: Table, time_heading: str | None, is_only_file: bool) -> list[slice]:
    """Split the rows of `table` into episodes.

    Episodes start where an episode column changes, and where time or a step counter restarts. Without either,
    a dataset's only file is split after its end flags.

    Raises:
        InputError: If an episode's rows are not consecutive.
    """
    id_changes = _find_id_changes(path, table)
    starts = set(id_changes or ())
    for name, values in table.columns.items():
        if name == time_heading or re.fullmatch(STEP_NAME, name.lower()):
            for row in np.flatnonzero(np.diff(values) < 0).tolist():
                start = max((index for index in starts if index <= row), default=0)
                # A small decrease is clock jitter, which `inspect` reports.
                if values[row] - values[row + 1] > 0.75 * (values[row] - values[start]) > 0:
                    starts.add(row + 1)
    if is_only_file and id_changes is None and not starts:
        for name, values in table.columns.items():
            if name.lower() in END_FLAGS:
                starts.update((np.flatnonzero(np.diff((values > 0).astype(int)) < 0) + 1).tolist())
    return [slice(*bounds) for bounds in pairwise([0, *sorted(starts), len(table.line_numbers)])]
