"""The end-to-end example: from a depth image to a served policy that lifts the object."""

import re
import runpy
from pathlib import Path

import cell
import deftly

SCRIPT = Path(__file__).parents[2] / "examples/depth_to_server.py"


def override_arguments(function, **overrides):
    return lambda *args, **kwargs: function(*args, **kwargs | overrides)


def test_served_policy_lifts_the_object(tmp_path, monkeypatch, capsys, quickly):
    # A smaller network and a range of ±2 cm for the object's position need fewer episodes and steps.
    cell_class = cell.Cell
    monkeypatch.setattr(cell, "Cell", lambda model, body, rng, _: cell_class(model, body, rng, 0.02))
    monkeypatch.setattr(deftly, "train", override_arguments(deftly.train, width=96, depth=2, batch_size=64))
    monkeypatch.setattr(deftly, "distill", override_arguments(deftly.distill, steps=300, batch_size=64))
    arguments = ["--episodes", "6", "--steps", "600", "--trials", "10", "--out", str(tmp_path)]
    monkeypatch.setattr("sys.argv", [str(SCRIPT), *arguments])
    runpy.run_path(str(SCRIPT))
    assert len(deftly.open_dataset(tmp_path / "demos")) == 6  # only successful episodes are recorded
    # Over three seeds, this policy succeeds 5 to 8 times. After 5 training steps, it never does.
    assert int(re.search(r"Lifted (\d+) of 10", capsys.readouterr().out)[1]) >= 3
