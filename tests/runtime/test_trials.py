"""The trial log."""

import deftly
from deftly.cli.main import run


def test_trials_are_counted_by_label(tmp_path, capsys):
    trials = deftly.Trials(tmp_path / "trials.jsonl")
    for index in range(9):
        trials.add(index < 7, policy="a", note="line\nbreak")
    assert run(["trials", str(trials.path), "--add", "success", "--policy", "a"]) == 0
    assert "80.0% (8 of 10; 95% interval 49.0% to 94.3%)" in capsys.readouterr().out


def test_unrelated_file_is_not_modified(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("unrelated")
    assert run(["trials", str(path), "--add", "failure"]) == 2
    assert path.read_text() == "unrelated"
