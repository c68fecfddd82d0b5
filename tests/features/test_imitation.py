"""Which frames are imitated: idle starts, LeRobot's `intervention` column, and corrections."""

import shutil

import numpy as np
import pytest

import deftly
from deftly.errors import InputError
from toys import TINY_OPTIONS


def create_ramp(idle_count=0, is_human=None):
    positions = np.r_[np.zeros(idle_count), np.arange(1.0, 21 - idle_count)][:, None].astype(np.float32)
    flags = {} if is_human is None else {"intervention": np.array(is_human, bool)[:, None]}
    return {"state": positions, "action": positions + 0.25} | flags


def list_chunks(data, **options):
    return [window["action"][:, 0].tolist() for window in deftly.WindowDataset(data, horizon=4, **options)]


def test_idle_start_is_trimmed_and_a_later_pause_is_not():
    episode = create_ramp(idle_count=8)
    for values in episode.values():
        values[12:16] = values[12]
    chunks = list_chunks([episode], trim_idle=True)
    assert (len(chunks), chunks[0]) == (14, [0.25, 0.25, 1.25, 2.25])
    assert len(list_chunks([episode])) == 20


def test_no_chunk_holds_an_action_of_the_policy():
    is_human = [0] * 5 + [1] * 5 + [0] * 7 + [1] * 3
    chunks = np.array(list_chunks([create_ramp(is_human=is_human)], n_executed=2)) - 1.25
    assert chunks[:, 0].tolist() == [5, 6, 7, 8, 17, 18, 19]
    assert np.take(is_human, chunks.astype(int)).all()


def test_intervention_survives_conversion_and_mixing(tmp_path):
    deftly.convert([create_ramp(is_human=[0] * 15 + [1] * 5)], tmp_path / "corrections", rate=10)
    deftly.convert([create_ramp()], tmp_path / "demos", rate=10)
    windows = deftly.WindowDataset([tmp_path / "demos", tmp_path / "corrections"])
    assert len(windows) == 25
    assert "intervention" not in windows[0]


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        (np.zeros(20), {}, "only a policy's own actions"),
        (np.full(20, 2), {}, "true or false"),
        (np.arange(20) > 5, {"hierarchy": "keyposes"}, "whole demonstrations"),
    ],
)
def test_unusable_interventions_are_rejected(flags, options, message):
    with pytest.raises(InputError, match=message):
        deftly.build_model([create_ramp() | {"intervention": flags}], **options)


def create_constant_episodes(context, action, count, **columns):
    states = np.random.default_rng(0).normal(context, 0.1, (count, 8, 1))
    return [
        {"state": state, "action": np.broadcast_to(action, (8,))[:, None] + 0.1 * state} | columns for state in states
    ]


def test_corrections_are_learned_and_old_data_is_kept(tmp_path, quickly):
    old_episodes = create_constant_episodes(-1, -1.0, 8) + create_constant_episodes(0, 1.0, 8)
    deftly.convert(old_episodes, tmp_path / "demos", rate=10)
    options = {"horizon": 1, "steps": 150, "relative": "none", "depth": 1}
    deftly.train(tmp_path / "demos", tmp_path / "run", **TINY_OPTIONS | options)
    is_human = np.arange(8) >= 6  # the policy's own wrong action is three times as frequent
    corrections = create_constant_episodes(1, np.where(is_human, -1.0, 1.0), 4, intervention=is_human)
    deftly.convert(corrections, tmp_path / "corrections", rate=10, task="a wording that the run never saw")
    arguments = {"data": tmp_path / "corrections", "steps": 150, "batch_size": 64}
    result = deftly.finetune(tmp_path / "run", out=tmp_path / "tuned", **arguments)
    assert "50% of each batch, and 16 earlier episodes" in " ".join(result.notes)
    states = np.float32([-1, 0, 1]).repeat(2).reshape(3, 2, 1)
    actions = deftly.load(tmp_path / "tuned").predict({"state": states}, np.zeros((3, 1, 1)))
    np.testing.assert_allclose(actions.ravel(), [-1.1, 1, -0.9], atol=0.3)

    second_round = deftly.finetune(tmp_path / "tuned", out=tmp_path / "second", **arguments | {"steps": 1})
    assert "20 earlier episodes" in " ".join(second_round.notes)
    shutil.move(tmp_path / "demos", tmp_path / "moved")
    with pytest.raises(InputError, match="--old-data"):
        deftly.finetune(tmp_path / "run", out=tmp_path / "tuned", **arguments)
    assert (
        deftly.finetune(tmp_path / "run", out=tmp_path / "tuned", old_data=str(tmp_path / "moved"), **arguments)
        == result
    )
