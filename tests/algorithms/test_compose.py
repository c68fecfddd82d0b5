import json
import shutil

import numpy as np
import pytest

import deftly
from deftly.cli.main import run as run_command
from shared_runs import measure_mode_frequencies, train_bimodal_run
from toys import REACH_ENV, TINY_OPTIONS, generate_reach_episodes

pytestmark = pytest.mark.usefixtures("quickly")


def generate_gaussian_episodes(key, mean, seed):
    """The action is normal with a standard deviation of 0.5, and independent of the observation `key`."""
    rng = np.random.default_rng(seed)
    return [{key: rng.normal(size=(500, 1)), "action": rng.normal(mean, 0.5, (500, 1))} for _ in range(8)]


def test_ensemble_with_different_observations_follows_the_weighted_mean_score(tmp_path):
    options = TINY_OPTIONS | {"holdout": 0, "steps": 300, "relative": "none", "horizon": 1, "n_executed": 1}
    options |= {"sampling_steps": 8, "sampler": "euler"}
    for key, mean, n_obs in (("a", -0.25, 1), ("b", 0.75, 2)):
        deftly.train(generate_gaussian_episodes(key, mean, n_obs), tmp_path / key, obs=key, n_obs=n_obs, **options)
    members = [str(tmp_path / key) for key in "ab"]
    assert run_command(["compose", *members, "--weights", "3", "1", "--out", str(tmp_path / "composed")]) == 0
    member_actions = deftly.load(members[0], seed=0).predict({"a": np.zeros((2000, 1, 1))})
    for member in members:
        shutil.rmtree(member)
    actions = deftly.load(tmp_path / "composed", seed=0).predict({key: np.zeros((2000, 2, 1)) for key in "ab"})
    # N(-0.25, s)^0.75 · N(0.75, s)^0.25 is N(0, s). Averaging two samples would give 0.79 s, and mixing them 1.3 s.
    assert actions.mean() == pytest.approx(0, abs=0.07)
    assert actions.std() == pytest.approx(member_actions.std(), rel=0.1)


def test_ensemble_of_identical_members_matches_the_member(reach_run, tmp_path):
    run = deftly.compose([reach_run, reach_run], tmp_path / "composed").run
    history = {"state": np.stack([episode["state"][:2] for episode in generate_reach_episodes(5, seed=3)])}
    noise = np.random.default_rng(0).normal(size=(5, 8, 2))
    policy = deftly.load(run)
    assert policy.predict(history, noise) == pytest.approx(deftly.load(reach_run).predict(history, noise), abs=0.01)
    prefix = {"prefix": np.full((5, 8, 2), 0.1), "prefix_mask": np.tile(np.arange(8) < 2, (5, 1))}
    assert policy.predict_horizon(history, **prefix)[:, :2] == pytest.approx(0.1, abs=1e-5)
    assert deftly.evaluate(run, REACH_ENV, episodes=5, workers=1, report=False).success_rate == 1
    assert deftly.evaluate_on_data(run, generate_reach_episodes(2, seed=9), report=False).episode_indices


def test_consensus_selects_the_only_mode_that_its_members_share(tmp_path_factory, tmp_path):
    members = [
        train_bimodal_run(tmp_path_factory.getbasetemp()),
        train_bimodal_run(tmp_path_factory.getbasetemp(), 1, "ddpm"),
    ]
    for member, mode in zip(members, (-1, 1), strict=True):
        assert measure_mode_frequencies(deftly.load(member), (mode, 0)) == pytest.approx([0.7, 0.3], abs=0.07)
    result = deftly.compose(members, tmp_path / "composed")
    assert "by consensus" in result.notes[0]
    frequencies = measure_mode_frequencies(deftly.load(result.run), (-1, 0, 1))
    # A mixture would give 0.3. Each member's 8 candidates miss the shared mode with probability 0.7^8 = 0.06.
    assert frequencies[1] > 0.85
    assert frequencies.sum() > 0.97


@pytest.mark.parametrize(
    ("modify_policy", "message"),
    [
        (lambda policy: policy["features"].update(rate=50), "rates differ: .*reach has 20 Hz, and .*other has 50 Hz"),
        (lambda policy: policy["features"]["actions"][0].update(unit="mm"), r"(?s)actions differ.*, m\).*, mm\)"),
        (lambda policy: policy["features"]["actions"][0].update(kind="delta"), r"(?s)actions differ.*position.*delta"),
        (lambda policy: policy["features"]["actions"].reverse(), "in their order"),
        (lambda policy: policy["features"]["actions"].pop(), "actions differ"),
        (lambda policy: policy["horizons"].update(horizon=16), "horizon differs"),
        (lambda policy: policy["features"]["observations"][0].update(dims=[0]), "different things as 'state'"),
    ],
)
def test_incompatible_members_are_rejected_with_their_difference(reach_run, tmp_path, modify_policy, message):
    other = shutil.copytree(reach_run, tmp_path / "other")
    manifest = json.loads((other / "run.json").read_text())
    modify_policy(manifest["model"]["policy"])
    (other / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(deftly.InputError, match=message):
        deftly.compose([reach_run, other], tmp_path / "composed")
    assert not (tmp_path / "composed").exists()
