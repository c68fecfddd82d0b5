"""Generate the tables of README.md and docs/*.md from benchmarks/results/. A test keeps the pages current.

The lines between ``<!-- table: NAME -->`` and ``<!-- end table -->`` are replaced by the table in NAME.json.
"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks/results"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Only table rows and blank lines may be inside a region, so a missing end marker cannot delete prose.
REGION_PATTERN = re.compile(r"^<!-- table: (\S+) -->\n(?:(?:\|.*)?\n)*(<!-- end table -->$)?", re.MULTILINE)


def format_table(table):
    rows = [table["columns"], ["---"] * len(table["columns"]), *table["rows"]]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def fill_tables(text, results_directory=RESULTS_DIRECTORY):
    """Return the Markdown `text` with each marked region regenerated from its file in `results_directory`."""

    def format_region(match):
        name, end_marker = match.groups()
        if not end_marker:
            raise ValueError(f"The table {name!r} must be followed directly by <!-- end table -->.")
        table = json.loads((results_directory / f"{name}.json").read_text(encoding="utf-8"))
        return f"<!-- table: {name} -->\n\n{format_table(table)}\n{end_marker}"

    return REGION_PATTERN.sub(format_region, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(fill_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
