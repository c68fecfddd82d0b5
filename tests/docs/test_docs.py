import re
import shlex
from pathlib import Path

import pytest

from deftly.cli.commands import parse_command
from deftly.diffusion.config import PROCESSES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def combinations():
    rows = [("Process", "`--prediction`", "`--sampler`", "`--grid`", "Steps"), ("---",) * 5]
    for name, method in PROCESSES.items():
        choices = (method.predictions, method.samplers, method.grids)
        rows.append((f"`{name}`", *map(", ".join, choices), f"{method.steps}{' only' * method.has_fixed_steps}"))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def test_the_docs_print_the_table_of_valid_combinations():
    assert combinations() in (ROOT / "docs/methods.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text().replace("\\\n", "")
    for line in re.findall(r"^deftly \w.*", text, re.MULTILINE):
        _, name, *arguments = shlex.split(line, comments=True)
        assert callable(parse_command(name, "", arguments))
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_files_that_the_field_table_names_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/field.md").read_text())
    assert len(names) > 30
    assert [name for name in names if not (ROOT / "src/deftly" / name).exists()] == []
