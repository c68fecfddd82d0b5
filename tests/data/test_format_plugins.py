"""Third-party dataset formats."""

import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import deftly
from deftly import registry
from deftly.errors import InputError
from recordings import list_problem_locations


@dataclass(frozen=True)
class JSONFormat:
    def matches_path(self, path):
        return (path / "episodes.json").is_file()

    def read_dataset(self, path):
        episodes = json.loads((path / "episodes.json").read_text())
        return deftly.Dataset.from_episodes(episodes, format="json", paths=(path,), rate=20)


@pytest.fixture
def json_directory(tmp_path, monkeypatch):
    """Register `JSONFormat` for one test, and return a dataset in that format."""
    deftly.open_dataset([{"action": [0]}])  # registers the built-in formats before the table is copied
    monkeypatch.setitem(registry._components, "format", registry.list_components("format"))
    registry.register_component("format", "json_episodes")(JSONFormat)
    episodes = [{"state": [[0.0], [np.nan]], "action": [[1.0], [2.0]]}, {"state": [[4.0]], "action": [[3.0]]}]
    (tmp_path / "episodes.json").write_text(json.dumps(episodes))
    return tmp_path


def test_third_party_format_is_opened_and_inspected(json_directory):
    data = deftly.open_dataset(json_directory)
    assert [episode["action"].tolist() for episode in data] == [[[1], [2]], [[3]]]
    result = deftly.inspect(json_directory, report=False)
    assert (result.format, result.episodes, result.frames, result.rate) == ("json", 2, 3, 20)
    assert list_problem_locations(result.problems) == [("non_finite", "state", 0, 1)]


def test_third_party_format_takes_precedence_over_builtin_formats(json_directory):
    (json_directory / "log.csv").write_text("state,action\n1,2\n")
    assert deftly.open_dataset(json_directory).format == "json"
    assert deftly.open_dataset(json_directory / "log.csv").format == "csv"


def test_errors_name_the_path_and_the_third_party_formats(json_directory):
    (json_directory / "episodes.json").write_text("[")
    with pytest.raises(InputError, match=f"{json_directory.name} cannot be read: JSONDecodeError"):
        deftly.open_dataset(json_directory)
    with pytest.raises(InputError, match=r"Supported: .*; json_episodes"):
        deftly.open_dataset(json_directory / "episodes.json")


def test_failed_plugin_is_reported_and_builtin_formats_still_open(tmp_path, monkeypatch, request):
    distribution = tmp_path / "site/broken-1.0.dist-info"
    distribution.mkdir(parents=True)
    (distribution / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text("[deftly.plugins]\nbroken = missing_format_module\n")
    monkeypatch.syspath_prepend(distribution.parent)
    registry.load_plugins.cache_clear()
    request.addfinalizer(registry.load_plugins.cache_clear)
    with pytest.raises(InputError, match=r"not a dataset.*'broken' failed to load: ModuleNotFoundError"):
        deftly.open_dataset(tmp_path)
    (tmp_path / "log.csv").write_text("state,action\n1,2\n")
    assert deftly.open_dataset(tmp_path).format == "csv"


def test_opening_a_csv_imports_no_library_of_another_format(tmp_path):
    (tmp_path / "log.csv").write_text("state,action\n1,2\n")
    program = "import sys, deftly; deftly.open_dataset(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split()
    assert not {"av", "h5py", "pyarrow", "zarr", "torch"} & set(modules)
