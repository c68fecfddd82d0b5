"""The defaults that depend on the data."""

import numpy as np
import pytest

import deftly
from deftly.algorithms.config import TrainConfig
from deftly.algorithms.defaults import resolve_defaults
from deftly.algorithms.training_plan import plan_training
from deftly.data.dataset import Dataset
from deftly.errors import InputError
from deftly.options import apply_options, flatten_options


def create_dataset(count=3, length=300, shapes=None, **details):
    rng = np.random.default_rng(0)
    episodes = [
        {key: rng.normal(size=(length, 3)).cumsum(0) for key in ("state", "action")}
        | {key: np.zeros((length, *shape), np.uint8) for key, shape in (shapes or {}).items()}
        for _ in range(count)
    ]
    return Dataset.from_episodes(episodes, **details)


def resolve_options(data, **options):
    return flatten_options(resolve_defaults(data, apply_options(TrainConfig(), options)))


@pytest.mark.parametrize(
    ("rate", "length", "options", "expected"),
    [
        (30, 300, {}, (48, 12)),
        (10, 300, {}, (16, 4)),
        (None, 300, {}, (16, 4)),
        (None, 300, {"rate": 20}, (32, 8)),
        (200, 300, {}, (64, 24)),
        (80, 80, {}, (20, 7)),
        (30, 300, {"horizon": 16}, (16, 6)),
        (30, 300, {"horizon": 2}, (2, 2)),
        (30, 300, {"n_executed": 20}, (48, 20)),
        (30, 300, {"hierarchy": "keyposes"}, (16, 4)),
    ],
)
def test_horizons_are_set_in_seconds(rate, length, options, expected):
    resolved = resolve_options(create_dataset(length=length, rate=rate), **options)
    assert (resolved["horizon"], resolved["n_executed"]) == expected


@pytest.mark.parametrize(("count", "held_out_count"), [(19, 0), (20, 2), (49, 4), (50, 5), (206, 10)])
def test_a_tenth_of_the_episodes_is_held_out(count, held_out_count):
    assert len(plan_training(create_dataset(count, 4), TrainConfig()).selected.ends) == count - held_out_count


def test_resolved_options_are_a_fixed_point():
    data = create_dataset(shapes={"front": (16, 16, 3)}, rate=30, tasks=["a", "b", "a"])
    resolved = resolve_options(data)
    assert resolved["obs"] == ("state", "front", "task")
    assert resolve_options(data, **resolved) == resolved


@pytest.mark.parametrize(
    "details", [{"tasks": ["a"] * 3}, {"tasks": ["a", "b", ""]}, {"tasks": ["a", "b", "c"], "has_paraphrases": True}]
)
def test_instruction_is_not_observed_for_one_task(details):
    assert not resolve_options(create_dataset(length=4, shapes={"front": (16, 16, 3)}, **details))["obs"]


def create_planar_episodes(object_scale=1.0):
    rng = np.random.default_rng(0)
    episodes = []
    for _ in range(10):
        effector, block = rng.uniform(0, 500, (2, 1, 2)) + rng.normal(0, 3, (2, 41, 2)).cumsum(1)
        angles = (rng.uniform(0, 7) + 0.2 * np.arange(40)) % (2 * np.pi)
        episodes.append({"state": np.c_[effector[:-1], object_scale * block[:-1], angles], "action": effector[1:]})
    return Dataset.from_episodes(episodes)


@pytest.mark.parametrize(
    ("object_scale", "options", "frame"), [(1, {}, (2, 3, 4)), (1, {"frame": "none"}, None), (0.001, {}, None)]
)
def test_planar_object_is_the_default_frame(object_scale, options, frame):
    plan = plan_training(create_planar_episodes(object_scale), apply_options(TrainConfig(), options))
    assert plan.policy.features.frame == frame


def test_episodes_are_excluded_by_index_and_by_problem():
    times = np.linspace(0, 1, 60)[:, None]
    episodes = [{"state": times * [1, index + 1], "action": np.sin(3 * times) * [2, index + 5]} for index in range(6)]
    episodes[1]["action"][7, 0] = np.nan
    episodes[4]["action"][30:, 0] += 9
    data = Dataset.from_episodes(episodes)
    plan = plan_training(data, apply_options(TrainConfig(), {"exclude": ["non finite", "jump", "2:4"]}))
    assert "Excluded 4 episodes: 1, 2, 3, 4." in plan.notes
    np.testing.assert_array_equal(plan.selected.states[59::60, 1], [1, 6])
    for entry, message in {"jumps": "jump", "0:6": "leaves no episode", "9": "Cannot select"}.items():
        with pytest.raises(InputError, match=message):
            deftly.build_model(data, exclude=entry)
