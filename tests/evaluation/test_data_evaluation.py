"""Open-loop evaluation on recorded episodes."""

import json

import numpy as np
import pytest

import deftly
from browser import render_page_text
from deftly.cli.main import run
from deftly.errors import InputError
from toys import TINY_OPTIONS, generate_reach_episodes


def test_episodes_that_training_excluded_are_not_held_out(tmp_path, quickly):
    episodes = generate_reach_episodes(5)
    episodes[1]["action"][3] = np.nan
    np.savez(
        tmp_path / "data.npz",
        episode_ends=24 * np.arange(1, 6),
        **{key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]},
    )
    deftly.train(
        tmp_path / "data.npz", tmp_path / "run", **TINY_OPTIONS | {"steps": 2}, exclude="non_finite", holdout=0.25
    )
    result = deftly.evaluate_on_data(tmp_path / "run", tmp_path / "data.npz", report=False)
    assert (result.episode_indices, result.held_out) == ((3,), True)


def test_offline_evaluation_uses_held_out_episodes_and_ranks_inputs(tmp_path, capfd, skip_compilation):
    rng = np.random.default_rng(0)
    source = [episode | {"distractor": rng.normal(size=(24, 1))} for episode in generate_reach_episodes(100)]
    deftly.convert(source, tmp_path / "data", rate=20)
    deftly.train(
        tmp_path / "data", tmp_path / "run", obs=["state", "distractor"], holdout=0.05, **TINY_OPTIONS | {"steps": 500}
    )
    assert run(["eval", str(tmp_path / "run"), "--data", str(tmp_path / "data"), "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["held_out"], result["episode_indices"]) == (True, [10, 30, 50, 70, 90])
    hold_errors = [
        np.abs(episode["action"][step : step + 8] - episode["state"][step, :2])
        for episode in source[10::20]
        for step in range(24)
    ]
    assert [joint["hold_still_error"] for joint in result["joints"]] == pytest.approx(
        np.concatenate(hold_errors).mean(0), rel=1e-5
    )
    assert result["error"] < result["hold_still_error"] / 3
    assert result["reliance"]["distractor"] < result["reliance"]["state[2]"] / 10
    assert "Error per joint" in render_page_text(tmp_path / "run/report.html")

    training_result = deftly.evaluate_on_data(tmp_path / "run", source[:3], report=False)
    assert training_result.held_out is False
    assert "TRAINING SET" in training_result.format_rows()[0][1]
    with pytest.raises(InputError, match=r"(?s)policy: state \(4,\), distractor.*data: +action"):
        deftly.evaluate_on_data(tmp_path / "run", generate_reach_episodes(2))
