"""Rollouts, evaluation and reports, on real simulators and on a toy environment."""

import base64
import io
import re
import shutil
from dataclasses import replace
from functools import partial

import av
import numpy as np
import pytest
from scipy.stats import binomtest

import deftly
from browser import render_page_text
from deftly.envs.registry import find_task
from deftly.envs.rollout import get_episode_seeds, iterate_rollouts
from deftly.errors import InputError
from deftly.evaluation.actor import build_actor
from deftly.evaluation.statistics import SmoothnessMeter
from deftly.inference.source import open_policy
from deftly_runtime.trials import wilson_interval
from toys import REACH_ENV, TINY_OPTIONS, generate_reach_episodes

PICK_PLACE = "metaworld/pick-place-v3"


def extract_videos(report_path):
    return [base64.b64decode(text) for text in re.findall(r'data:video/mp4;base64,([^"]+)', report_path.read_text())]


@pytest.mark.parametrize(("successes", "trials"), [(0, 10), (43, 50), (100, 100)])
def test_wilson_interval_matches_scipy(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson_interval(successes, trials) == pytest.approx(tuple(expected), abs=1e-6)


def test_smoothness_separates_differences_within_and_between_chunks():
    smoothness = SmoothnessMeter(n_executed=2)
    smoothness.add_episode(np.array([[0.0], [1], [4], [5]]))
    assert smoothness.compute_means() == {"step": 1, "seam_step": 3, "acceleration": 2}


def test_collection_and_evaluation_seeds_are_disjoint():
    collection_seeds = get_episode_seeds("collect", 0, 1000)
    evaluation_seeds = get_episode_seeds("evaluate", 0, 1000)
    assert len({*collection_seeds, *evaluation_seeds, *get_episode_seeds("evaluate", 1, 1000)}) == 3000


def test_trained_policy_succeeds_and_result_is_independent_of_worker_count(reach_run):
    serial = deftly.evaluate(reach_run, REACH_ENV, episodes=35, workers=1, report=False)
    parallel = deftly.evaluate(reach_run, REACH_ENV, episodes=35, workers=2, report=False)
    assert serial.success_rate > 0.85
    assert serial.success_interval[0] < serial.success_rate
    assert 0 < serial.latency_ms["p50"] <= serial.latency_ms["p99"]
    assert replace(serial, latency_ms={}) == replace(parallel, latency_ms={})


def test_batched_rollouts_match_policy_act(reach_run):
    task = find_task(REACH_ENV)
    policy = deftly.load(reach_run, noise_scale=0, compiled=False, guard=False)
    actor = build_actor(policy, open_policy(reach_run).policy.get_features(), task)
    for rollout in iterate_rollouts(task, actor, [1, 2, 3]):
        policy.reset()
        actions = [policy.act({"state": state}) for state in rollout.observations["state"][:-1]]
        assert np.array(actions) == pytest.approx(rollout.actions, abs=1e-5)


def test_incompatible_or_unknown_environment_raises_input_error(reach_run):
    with pytest.raises(InputError, match=r"(?s)policy: +state \(4,\).*20 Hz.*environment: +state \(5,\).*10 Hz"):
        deftly.evaluate(reach_run, "pusht")
    with pytest.raises(InputError, match="continuous"):
        deftly.evaluate(reach_run, "CartPole-v1")
    for name in ("missing", "metaworld/missing"):
        with pytest.raises(InputError, match="missing"):
            deftly.evaluate(reach_run, name)


def test_report_without_renderer_plots_trajectories_and_escapes_user_text(tmp_path, skip_compilation):
    markup = "<script>alert(1)</script> $\\x$"
    deftly.train(
        generate_reach_episodes(5),
        tmp_path,
        obs=["tip=state[:2]", "goal=state[2:]"],
        action_names=[markup, "y"],
        **TINY_OPTIONS | {"steps": 2},
    )
    result = deftly.evaluate(tmp_path, REACH_ENV, episodes=5)
    html = (tmp_path / "report.html").read_text()
    assert dict(result.format_rows())["Success"] in html
    assert "<video" not in html
    assert html.count("data:image/png") >= 4
    assert "<script" not in html
    assert "&lt;script&gt;" in html
    assert not re.search(r'(src|href)="(?!data:)', html)
    assert markup in render_page_text(tmp_path / "report.html")


def test_metaworld_collect_train_and_evaluate(tmp_path, monkeypatch, skip_compilation):
    data = deftly.collect(PICK_PLACE, tmp_path / "demos", episodes=12, workers=1)
    initial_states = np.array([episode["state"][0] for episode in data])
    assert (len(data), data.rate, data.actions[0].kind) == (12, 80, "delta")
    assert len(np.unique(initial_states[:, 4:6], axis=0)) == len(np.unique(initial_states[:, -3:], axis=0)) == 12
    assert all(
        episode["next.reward"][-1] > episode["next.reward"][0] and np.abs(episode["action"]).max() <= 1
        for episode in data
    )
    assert deftly.collect(PICK_PLACE, tmp_path / "demos", episodes=12, workers=1).frames == data.frames
    with pytest.raises(InputError, match="another dataset"):
        deftly.collect(PICK_PLACE, tmp_path / "demos", episodes=13)

    deftly.train(data, tmp_path / "run", **TINY_OPTIONS | {"steps": 2})
    monkeypatch.setenv("MUJOCO_GL", "disable")
    assert deftly.evaluate(tmp_path / "run", PICK_PLACE, episodes=2, workers=1).starts_seen_in_training == 0
    assert not extract_videos(tmp_path / "run/report.html")
    # Evaluating on the collection seeds must be detected.
    monkeypatch.setattr(
        "deftly.evaluation.simulated.get_episode_seeds", lambda _, *args: get_episode_seeds("collect", *args)
    )
    assert (
        deftly.evaluate(tmp_path / "run", PICK_PLACE, episodes=2, workers=1, report=False).starts_seen_in_training == 2
    )


def test_pusht_report_contains_video(tmp_path, skip_compilation):
    states = np.random.default_rng(0).uniform(0, [512, 512, 512, 512, 6], (50, 5))
    deftly.train(
        [{"state": states, "action": states[:, :2]}],
        tmp_path / "run",
        recipe="pusht-state",
        **TINY_OPTIONS | {"steps": 2},
    )
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    result = deftly.evaluate(run, "pusht", episodes=1)
    assert (result.successes, result.mean_length) == (0, 300)
    (video,) = extract_videos(run / "report.html")
    frames = [frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(video)).decode()]
    assert len(frames) == 151
    assert frames[0].std() > 5
    assert "Failure: 300 steps" in render_page_text(run / "report.html")


def test_suite_collects_trains_and_evaluates_each_task(tmp_path, quickly, monkeypatch):
    monkeypatch.setattr("deftly.suites.collect", partial(deftly.collect, workers=1))
    monkeypatch.setattr("deftly.suites.evaluate", partial(deftly.evaluate, report=False, workers=1))
    tasks = "metaworld/drawer-close-v3,metaworld/handle-press-v3"
    options = TINY_OPTIONS | {"batch_size": 16, "steps": 150}
    result = deftly.suite(tasks, tmp_path, recipe="metaworld-state", demonstrations=4, episodes=2, **options)
    assert [task_result.env for task_result in result.results] == tasks.split(",")
    assert result.episodes == 4 >= result.successes >= 2
    with pytest.raises(InputError, match="several tasks"):
        deftly.evaluate(tmp_path / "metaworld-drawer-close-v3/run", "metaworld/MT10")
