"""The benchmark scripts, their results files and the tables of the docs agree."""

import ast
import json

import pytest

import write_tables
from benchmarks import common

RESULTS = {path.stem: json.loads(path.read_text()) for path in write_tables.RESULTS_DIRECTORY.glob("*.json")}


@pytest.mark.parametrize("page", write_tables.PAGES, ids=lambda page: page.name)
def test_tables_are_current(page):
    text = page.read_text()
    assert text == write_tables.fill_tables(text), "Run python docs/write_tables.py."


def test_every_results_file_is_used():
    matches = [match for page in write_tables.PAGES for match in write_tables.REGION_PATTERN.finditer(page.read_text())]
    assert {match[1] for match in matches} == set(RESULTS)


def test_scripts_match_results_files():
    expected = {}
    for name, table in RESULTS.items():
        assert table["hardware"]
        assert table["versions"]["torch"]
        assert {len(row) for row in table["rows"]} == {len(table["columns"])}
        expected[name] = (table["command"].split()[2], table["columns"])
    actual = {}
    for path in write_tables.ROOT.glob("benchmarks/*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "write_table":
                name, columns = map(ast.literal_eval, node.args[:2])
                actual[name] = (f"benchmarks.{path.parent.name}.{path.stem}", columns)
    assert actual == expected


def test_written_table_fills_its_region(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(common, "RESULTS_DIRECTORY", tmp_path)
    monkeypatch.setattr("sys.orig_argv", ["/bin/python3", "-m", "benchmarks.area.name", "/data/my data"])
    common.write_table("speed", ["Policy", "Speedup"], iter([("`a`", "2×"), ("b", 1)]))
    markdown = "| Policy | Speedup |\n| --- | --- |\n| `a` | 2× |\n| b | 1 |\n\n"
    assert capsys.readouterr().out == markdown
    table = json.loads((tmp_path / "speed.json").read_text())
    assert table["command"] == "python -m benchmarks.area.name 'my data'"
    assert table["hardware"]
    assert {"python", "deftly", "torch"} <= set(table["versions"])

    page = "Before.\n\n<!-- table: speed -->\n{}<!-- end table -->\n\nAfter.\n"
    assert write_tables.fill_tables(page.format("| stale |\n"), tmp_path) == page.format(f"\n{markdown}")

    common.write_table("unsaved", ["Policy"], [("a",)], save=False)
    assert [path.name for path in tmp_path.iterdir()] == ["speed.json"]


def test_missing_end_marker_is_rejected():
    with pytest.raises(ValueError, match="'latency' must be followed"):
        write_tables.fill_tables("<!-- table: latency -->\nProse.\n<!-- table: startup -->\n<!-- end table -->\n")
