"""CSV files of one or more episodes. Headings such as ``state_0`` or ``action.x (mm)`` group columns into features."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deftly.data.dataset import ACTION, Dataset
from deftly.data.formats.csv_episodes import fill_forward, find_episode_rows
from deftly.data.formats.csv_tables import Table, read_table
from deftly.data.formats.paths import CSV_SUFFIXES, list_files
from deftly.data.keys import EPISODE_NAME, SECONDS_PER_UNIT, TIME_NAME
from deftly.data.problems import Problem
from deftly.data.timestamps import estimate_rate
from deftly.errors import require
from deftly.specs import Array

_UNIT_SUFFIX = re.compile(r"(.+?)\s*[(\[]([^\d()\[\]][^()\[\]]*)[)\]]")
_GROUPED_HEADING = re.compile(
    r"((?:observation\.)?(?:environment_)?state|actions?|obs(?:ervations?)?|goal)[._/ -](.+)"
    r"|(.*?[a-z])[._/ \[-]?(\d+)\]?"
)
_TIME_HEADING = re.compile(
    rf"(%?(?:t|{TIME_NAME}))(?:[_ ]({'|'.join(SECONDS_PER_UNIT)}))?|({'|'.join(SECONDS_PER_UNIT)})"
)
_ROW_INDEX = re.compile(r"unnamed: \d+(\.\d+)?|level_0|#")
"""The headings that pandas and spreadsheet programs give to an index column."""
_TASK = "task"
MIN_RATE_STEPS = 20
MAX_RATE_RATIO = 1.2
"""An episode of at least `MIN_RATE_STEPS` steps is rejected if its rate differs from the mean by this factor."""


class _Heading(NamedTuple):
    key: str
    dim: str
    unit: str


def _split_unit(text: str) -> tuple[str, str]:
    name, unit = match.groups() if (match := _UNIT_SUFFIX.fullmatch(text)) else (text, "unknown")
    return " ".join(name.lower().split()), unit


def _find_time_unit(text: str) -> str | None:
    """Return the unit of the time column with heading `text`, "unknown" if it has none, or None for other columns."""
    name, unit = _split_unit(text)
    match = _TIME_HEADING.fullmatch(name)
    if match is None or name in ("s", "min") or _GROUPED_HEADING.fullmatch(name):
        return None
    return "ns" if name == "%time" else match[2] or match[3] or unit  # rostopic writes %time in nanoseconds


def _find_time_heading(table: Table) -> str | None:
    """Of several time columns, choose by name and not by column order."""
    headings = [text for text in table.columns if _find_time_unit(text)]
    return min(headings, key=lambda text: (text.lower() != "timestamp", len(text), text.lower()), default=None)


def _parse_heading(text: str) -> _Heading:
    name, unit = _split_unit(text)
    key, dim = (
        (match[1] or match[3], match[2] or match[4]) if (match := _GROUPED_HEADING.fullmatch(name)) else (name, "")
    )
    return _Heading(ACTION if key == "actions" else key, dim, unit)


def _index_columns_by_heading(table: Table) -> dict[_Heading, np.ndarray]:
    time_heading = _find_time_heading(table)
    columns = {}
    for text, values in table.columns.items():
        if unit := _find_time_unit(text):
            heading = _Heading("timestamp" if text == time_heading else f"{text.lower()}_timestamp", "", unit)
        else:
            heading = _parse_heading(text)
        columns[heading] = values
    return columns


def _read_table(path: Path) -> Table:
    """Read `path` without its row indices, and without the episode and task columns that are empty."""
    table = read_table(path, EPISODE_NAME)
    columns = {
        text: values
        for text, values in table.columns.items()
        if not re.fullmatch(f"{_ROW_INDEX.pattern}|{EPISODE_NAME}", text.lower())
        and not (text.lower() == _TASK and np.isnan(values).all())
    }
    return replace(table, columns=columns)


def read_csv(path: Path) -> Dataset:
    files = list_files(path, *CSV_SUFFIXES)
    tables = [_read_table(file) for file in files]
    columns = [_index_columns_by_heading(table) for table in tables]
    require(any(columns), f"{path} has no rows of numbers.")
    reference = next(index for index, file_columns in enumerate(columns) if file_columns)
    groups: dict[str, list[_Heading]] = defaultdict(list)
    for heading in columns[reference]:
        groups[heading.key].append(heading)
    text_examples = {
        name.lower(): next(filter(None, cells))
        for name, cells in tables[reference].text_columns.items()
        if not re.fullmatch(f"{EPISODE_NAME}|{_TASK}", name.lower())
    }
    for name, text in text_examples.items():
        require(
            _parse_heading(name).key not in {*groups, ACTION} - {"timestamp"},
            f"{files[reference]}, column {name!r}: {text!r} is not a number.",
        )
    require(
        ACTION in groups,
        f"{files[reference]} has no action columns among: {', '.join(tables[reference].columns) or 'none'}. "
        "Start their headings with 'action', as in action_0 or action.x.",
    )
    for headings in groups.values():
        if all(heading.dim.isdecimal() for heading in headings):
            headings.sort(key=lambda heading: int(heading.dim))
    episodes = []
    labels = []
    step_tasks = []
    for file, table, file_columns in zip(files, tables, columns, strict=True):
        require(
            len(file_columns) == len(table.columns), f"{file} has two headings that differ only in case or punctuation."
        )
        mismatches = sorted(
            f"{key} {dim}".strip() + f" ({unit})" * (unit != "unknown")
            for key, dim, unit in set(file_columns) ^ set(columns[reference])
        )
        require(
            not file_columns or not mismatches,
            f"{file} and {files[reference].name} differ in the numeric columns: {', '.join(mismatches)}.",
        )
        values = {key: _stack_columns(file_columns, headings) for key, headings in groups.items()}
        tasks = next(
            (cells for name, cells in table.text_columns.items() if name.lower() == _TASK),
            [""] * len(table.line_numbers),
        )
        episode_rows = find_episode_rows(file, table, _find_time_heading(table), len(files) == 1)
        filled_tasks = fill_forward(tasks)
        for rows in episode_rows:
            episodes.append({key: array[rows] for key, array in values.items()})
            labels.append(
                f"{file.name} from line {table.line_numbers[rows.start]}" if len(episode_rows) > 1 else file.name
            )
            if table.line_numbers:
                step_tasks.append(fill_forward(tasks[rows]) if any(tasks[rows]) else filled_tasks[rows])

    data = Dataset.from_episodes(
        episodes,
        format="csv",
        paths=(path,),
        labels=labels,
        problems=[Problem("left_out", "left out, as it contains text.", name) for name in text_examples],
    ).with_step_tasks(step_tasks)
    features = dict(data.features)
    for key, headings in groups.items():
        names = (
            None
            if all(heading.dim.isdecimal() or not heading.dim for heading in headings)
            else tuple(heading.dim for heading in headings)
        )
        units = tuple(heading.unit for heading in headings)
        features[key] = replace(features[key], names=names, units=units if set(units) != {"unknown"} else None)
    return replace(
        data,
        features=features,
        rate=_estimate_dataset_rate(data, groups["timestamp"][0].unit) if "timestamp" in groups else None,
    )


def _stack_columns(columns: dict[_Heading, np.ndarray], headings: list[_Heading]) -> np.ndarray:
    values = np.stack([columns.get(heading, np.empty(0)) for heading in headings], 1)
    return values[:, 0] if len(headings) == 1 and not headings[0].dim and headings[0].key != ACTION else values


def _find_seconds_per_unit(data: Dataset, unit: str, first_time: float) -> float:
    if unit == "unknown":  # seconds, unless the magnitude is that of a Unix time in a smaller unit
        return next((scale for scale in (1e-3, 1e-6, 1e-9) if 1e9 < first_time * scale < 1e10), 1.0)
    require(
        unit.lower() in SECONDS_PER_UNIT,
        f"The time column of {data.source} has the unit {unit!r}. Use s, ms, us or ns.",
    )
    return SECONDS_PER_UNIT[unit.lower()]


def _estimate_dataset_rate(data: Dataset, unit: str) -> float | None:
    episode_times: list[Array] = np.split(data.read("timestamp").ravel(), data.ends[:-1])
    seconds_per_unit = _find_seconds_per_unit(data, unit, episode_times[0][0])
    rate = estimate_rate(episode_times, seconds_per_unit)
    if rate is None or (unit == "unknown" and not 1 < rate <= 2000):  # step counts, or a unit other than seconds
        return None
    for episode, times in enumerate(episode_times):
        episode_rate = estimate_rate([times], seconds_per_unit) if len(times) >= MIN_RATE_STEPS else None
        require(
            episode_rate is None or 1 / MAX_RATE_RATIO < episode_rate / rate < MAX_RATE_RATIO,
            f"{data.label(episode)} was recorded at {episode_rate} Hz, but {data.source} averages {rate} Hz. "
            "Resample the episodes to one rate.",
        )
    return rate
