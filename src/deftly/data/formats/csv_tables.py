"""Parses one CSV file, detecting its encoding, delimiter, header row and decimal separator."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import numpy as np

from deftly.errors import InputError, require
from deftly.specs import Array

MAX_BYTES = 256 * 2**20
_SPECIAL_VALUES = {"": "nan", "na": "nan", "n/a": "nan", "#n/a": "nan", "null": "nan", "true": "1", "false": "0"}
_NUMERIC_CELL = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?|-?nan|-?inf|true|false", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}(,\d{3})+")


@dataclass(frozen=True)
class Table:
    columns: dict[str, Array]
    """The numeric columns ``(N,)``, by heading."""
    text_columns: dict[str, list[str]]
    """The cells of each non-numeric column, by heading."""
    line_numbers: list[int]
    """Each row's line number."""


def _read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of each non-empty row."""
    require(
        path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for one CSV file."
    )
    decoded = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"]
    ).best()
    require(decoded is not None, f"{path} is not text. Save it as CSV.")
    text = str(decoded).lstrip("\ufeff").replace("\xa0", " ")
    # Decimal commas can outnumber the delimiter, but only the delimiter also occurs in the header.
    lines = [line for line in text[:200_000].splitlines()[:50] if line.strip(" ,;\t|")]
    delimiter = max(";\t|,", key=lambda candidate: sum(candidate in line for line in lines))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, row) for line, row in stripped if any(row)]


def _is_data_row(row: list[str]) -> bool:
    return 2 * sum(_NUMERIC_CELL.fullmatch(cell) is not None for cell in row) > sum(map(bool, row))


def _is_comment(row: list[str]) -> bool:
    """Return whether `row` starts with ``#``, unless that is a #N/A or #REF! cell in a row of numbers."""
    return row[0].startswith("#") and not any(map(_NUMERIC_CELL.fullmatch, row))


def read_table(path: Path, text_heading_pattern: str) -> Table:
    """Read `path`. Columns whose heading matches `text_heading_pattern` are not parsed as numbers.

    Raises:
        InputError: If the file is too large or not text, or has no header, a duplicate heading or a malformed row.
    """
    rows = _read_rows(path)
    first_data_row = next((index for index, (_, row) in enumerate(rows) if _is_data_row(row)), len(rows))
    if first_data_row == len(rows):  # half or more of the columns may be text
        has_numbers = [sum(map(bool, map(_NUMERIC_CELL.fullmatch, row))) >= 2 for _, row in rows]
        first_data_row = has_numbers.index(True) if any(has_numbers) else first_data_row
    if first_data_row == len(rows):
        require(len(rows) <= 2, f"{path} has no rows of numbers. Separate the columns with commas, semicolons or tabs.")
        return Table({}, {}, [])
    require(first_data_row, f"{path} has no header. Name its columns, such as state_0, state_1, action_0, action_1.")
    # A title, comments or a row of units may also precede the data. The header has the most non-empty cells.
    header_row = max(
        range(first_data_row),
        key=lambda i: (min(sum(map(bool, rows[i][1])), len(rows[first_data_row][1])), not _is_comment(rows[i][1])),
    )
    header = [rows[header_row][1][0].lstrip("# "), *rows[header_row][1][1:]]  # numpy.savetxt writes it as a comment
    malformed_rows = [
        (line, row) for line, row in rows[header_row + 1 : first_data_row] if any(map(_NUMERIC_CELL.fullmatch, row))
    ]
    body = [
        (line, row) for line, row in (*malformed_rows, *rows[first_data_row:]) if row != header and not _is_comment(row)
    ]
    width = max(index for index, name in enumerate(header) if name) + 1
    for line, row in body:
        if len(row) < width or any(row[width:]):
            raise InputError(
                f"{path}, line {line}: {len(row)} values under {width} headings. Repair or remove the line."
            )
    names = [name for name in header if name]
    duplicates = [name for name in names if names.count(name) > 1]
    require(not duplicates, f"{path} has two columns named {duplicates[:1]}. Rename one.")
    line_numbers = [line for line, _ in body]
    table = Table({}, {}, line_numbers)
    cells = {name: [row[index] for _, row in body] for index, name in enumerate(header) if name}
    numeric_cells = {
        name: values
        for name, values in cells.items()
        if any(map(_NUMERIC_CELL.fullmatch, values)) and not re.fullmatch(text_heading_pattern, name, re.IGNORECASE)
    }
    _replace_decimal_commas(path, numeric_cells, line_numbers)
    for name, values in cells.items():
        if name in numeric_cells:
            table.columns[name] = _parse_numbers(path, name, numeric_cells[name], line_numbers)
        elif any(values):
            table.text_columns[name] = values
        else:
            table.columns[name] = np.full(len(line_numbers), np.nan)
    return table


def _replace_decimal_commas(path: Path, columns: dict[str, list[str]], line_numbers: list[int]) -> None:
    """Replace decimal commas in `columns` by points, in place. Raise if they could be thousands separators."""
    comma_cells = [(name, row) for name, values in columns.items() for row, cell in enumerate(values) if "," in cell]
    if not comma_cells:
        return
    has_decimal_points = any("." in cell for values in columns.values() for cell in values)
    if has_decimal_points or all(_THOUSANDS.fullmatch(columns[name][row]) for name, row in comma_cells):
        name, row = comma_cells[0]
        raise InputError(
            f"{path}, line {line_numbers[row]}, column {name!r}: the comma in {columns[name][row]!r} could mark "
            "decimals or thousands. Save the numbers with decimal points and no thousands separators."
        )
    for name, row in comma_cells:
        columns[name][row] = columns[name][row].replace(",", ".")


def _parse_numbers(path: Path, name: str, cells: list[str], line_numbers: list[int]) -> Array:
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            values[row] = float(_SPECIAL_VALUES.get(cell.lower(), cell).replace("−", "-"))
        except ValueError:
            raise InputError(f"{path}, line {line_numbers[row]}, column {name!r}: {cell!r} is not a number.") from None
    return values
