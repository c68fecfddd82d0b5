"""Costs, fixed actions, prefixes and log-likelihoods, on policies with two modes."""

import json

import numpy as np
import pytest
import torch

import deftly
from deftly.errors import InputError
from shared_runs import (
    BIMODAL_HISTORY,
    measure_mode_frequencies,
    train_bimodal_run,
    train_bimodal_student,
    train_fork_run,
)
from toys import TINY_OPTIONS, compute_fork_fractions, generate_fork_episodes

FORK_HISTORY = {"state": np.zeros((500, 2, 2))}


@pytest.fixture(scope="module")
def fork_run(tmp_path_factory):
    return train_fork_run(tmp_path_factory.getbasetemp())


def test_unsteered_policy_matches_the_mode_frequencies(fork_run):
    left_fraction, between_fraction = compute_fork_fractions(deftly.load(fork_run, compiled=False))
    assert left_fraction == pytest.approx(0.3, abs=0.05)
    assert between_fraction <= 0.005
    # The report plots a multimodal observation.
    offsets = np.array(json.loads((fork_run / "samples.json").read_text())[0]["sampled"])[:, 3, 1]
    assert offsets.min() < -0.5 < 0.5 < offsets.max()


def test_cost_gradient_steers_to_the_minor_mode(fork_run):
    policy = deftly.steer(fork_run, cost=lambda chunks: 10 * torch.relu(-chunks[..., 1]).mean(1))
    assert compute_fork_fractions(policy)[0] > 0.8


@pytest.mark.parametrize("cost_difference", [-1.0, 1.0, 2.0])
def test_resampling_gives_density_times_exp_negative_cost(tmp_path_factory, cost_difference):
    student = train_bimodal_student(tmp_path_factory.getbasetemp())
    weights = measure_mode_frequencies(deftly.load(student, compiled=False)) * np.exp([-cost_difference, 0])
    policy = deftly.steer(student, cost=lambda chunks: -cost_difference * chunks.mean((1, 2)))
    frequencies = measure_mode_frequencies(policy)
    assert frequencies / frequencies.sum() == pytest.approx(weights / weights.sum(), abs=0.04)
    assert frequencies.sum() > 0.93


def test_fixed_actions_hold_and_select_their_mode(fork_run):
    fixed_actions = {3: [1 / 3, 0.85], 4: [5 / 12, 0.95], 5: [0.5, 1]}
    chunks = deftly.steer(fork_run, fixed_actions=fixed_actions, sampler="ddpm", seed=0).predict_horizon(FORK_HISTORY)
    assert np.abs(chunks[:, 5] - [0.5, 1]).max() < 1e-5
    assert np.mean(chunks[:, 1, 1] > 0) > 0.6
    with pytest.raises(InputError, match="demonstrated range"):
        deftly.steer(fork_run, fixed_actions={0: [0, 9]})


@pytest.mark.parametrize("kind", ["ensemble", "consensus", "resampled student"])
def test_fixed_actions_hold_on_a_wrapped_policy(tmp_path_factory, tmp_path, quickly, kind):
    run = train_bimodal_run(tmp_path_factory.getbasetemp())
    student = train_bimodal_student(tmp_path_factory.getbasetemp())
    options = {"fixed_actions": {1: [0.01], 2: [0.01], 3: [0.01]}, "seed": 0}
    if kind == "resampled student":
        policy = deftly.steer(student, cost=lambda chunks: chunks.diff(dim=1).square().sum((1, 2)) * 10, **options)
    else:
        policy = deftly.steer(deftly.compose([run, run if kind == "ensemble" else student], tmp_path).run, **options)
    chunks = policy.predict_horizon({"state": BIMODAL_HISTORY["state"][:200]})
    assert chunks[:, 1:] == pytest.approx(0.01, abs=1e-5)
    assert np.mean(np.abs(chunks[:, 0]) < 0.25) > 0.8  # the free step takes that mode, which otherwise has 0.3


@pytest.mark.parametrize("process", ["flow", "ddpm"])
def test_prefix_is_kept_and_selects_its_mode(tmp_path, quickly, process):
    deftly.train(
        generate_fork_episodes(), tmp_path, **TINY_OPTIONS | {"steps": 400, "sampling_steps": 8}, process=process
    )
    policy = deftly.load(tmp_path, seed=0)
    history = {"state": np.zeros((300, 2, 2))}
    prefix = np.tile(generate_fork_episodes(1)[0]["action"][:8], (300, 1, 1))
    unconditioned = policy.predict_horizon(history)
    conditioned = policy.predict_horizon(history, prefix=prefix, prefix_mask=np.tile(np.arange(8) < 3, (300, 1)))
    np.testing.assert_allclose(conditioned[:, :3], prefix[:, :3], atol=1e-3)
    assert (unconditioned[:, 6, 1] > 0).mean() < 0.45
    assert (conditioned[:, 6, 1] > 0).mean() > 0.8


def test_log_likelihood_is_higher_at_the_modes_than_between_them(fork_run):
    right = generate_fork_episodes()[-1]["action"][:8]
    chunks = [right, right * [1, -1], right * [1, 0]]
    log_likelihoods = deftly.log_likelihood(fork_run, {"state": np.zeros((3, 2, 2))}, chunks, steps=32)
    assert min(log_likelihoods[:2]) > log_likelihoods[2] + 5
