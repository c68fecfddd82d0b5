"""The verdict of `eval --data`, on policies whose quality is known."""

import numpy as np
import pytest
from scipy import stats

import scenes
from deftly.algorithms.config import TrainConfig
from deftly.algorithms.training_plan import plan_training
from deftly.data.dataset import Dataset
from deftly.evaluation.assessment import Assessor
from deftly.evaluation.baselines import predict_baselines
from deftly.evaluation.statistics import estimate_by_episode
from deftly.options import apply_options
from deftly_runtime.policy import Policy

STEP_COUNT = 12


def create_episode(spot):
    """The hand moves a fixed fraction of the way to the spot in each step, and then the gripper closes."""
    positions = np.outer(1 - 0.8 ** np.arange(STEP_COUNT + 1), spot)
    gripper = np.arange(STEP_COUNT) >= 9
    image = scenes.render_image(spot)
    return {
        "state": np.c_[positions[:-1], np.arange(STEP_COUNT)],
        "action": np.c_[positions[1:], gripper],
        "front": np.stack([image] * STEP_COUNT),
        "side": np.stack([image[::-1]] * STEP_COUNT),
    }


def locate_spot(images, by_brightness):
    is_spot = images[..., 0] > (200 if by_brightness else 2.0 * images[..., 1])
    rows, columns = np.linspace(-1.3, 1.3, 32), np.linspace(-1.3, 1.3, 40)
    return np.c_[is_spot.sum(1) @ columns, is_spot.sum(2) @ rows] / np.maximum(is_spot.sum((1, 2)), 1)[:, None]


def build_assessor(find_spot, selected=(0, 1, 2, 3, 4)):
    data = Dataset.from_episodes([create_episode(spot) for spot in scenes.sample_positions(12, 0)], rate=10)
    plan = plan_training(data, apply_options(TrainConfig(), {"horizon": 5}))

    def predict_chunk(inputs):
        state = inputs["state"][:, -1:]
        spot = find_spot(inputs)[:, None]
        steps = np.minimum(state[..., 2:] + np.arange(5)[:, None], STEP_COUNT - 1)
        positions = spot + (state[..., :2] - spot) * 0.8 ** (steps + 1 - state[..., 2:])
        return np.concatenate([positions, steps >= 9], -1).astype(np.float32)

    episodes = data.select(list(selected))
    observations = {key: episodes.read(key) for key in ("state", "front", "side")}
    policy = Policy(plan.policy.get_spec(), predict_chunk)
    return Assessor(policy, observations, plan.policy.features, plan.selected, list(selected), 0)


def assess_policy(find_spot, held_out=True):
    return build_assessor(find_spot).assess(held_out, [10, 11, 12, 13, 14], [])


def test_policy_that_locates_the_object_is_promising_and_its_camera_is_identified():
    result = assess_policy(lambda inputs: locate_spot(inputs["front"][:, -1], False))
    front, side = result.cameras
    assert (result.verdict, result.ignores_cameras) == ("promising", False)
    assert result.score > 0.95
    assert [row.name for row in result.errors] == ["policy", "holding still", "state only", "linear"]
    assert front.other_episode.mean > 10
    assert front.lighting.mean == side.other_episode.mean == side.shift.mean == 0
    assert [text for text in result.advice if "sensitive" in text] == [
        "front is sensitive to a shifted view: mount it firmly, or record from nearby poses."
    ]


def test_copycat_gains_nothing_from_the_velocity_and_is_flagged():
    def extrapolate_motion(inputs):
        previous, current = inputs["state"][..., :2].swapaxes(0, 1)
        return current + 4 * (current - previous)

    result = assess_policy(extrapolate_motion)
    assert result.errors == assess_policy(lambda inputs: inputs["state"][:, -1, :2]).errors
    assert (result.verdict, result.ignores_cameras) == ("not ready", True)


def test_sensitivity_to_lighting_is_reported_and_training_episodes_give_no_verdict():
    result = assess_policy(lambda inputs: locate_spot(inputs["front"][:, -1], True), held_out=False)
    assert result.verdict == "inconclusive"
    assert any("front is sensitive to lighting" in text for text in result.advice)


def test_saliency_is_brightest_on_the_object():
    saliency = build_assessor(lambda inputs: locate_spot(inputs["front"][:, -1], False)).render_saliency()
    image = scenes.render_image(scenes.sample_positions(12, 0)[0])
    gains = saliency["front"][0][..., 0] * 255 / image[..., 0]
    assert gains[image[..., 0] > 200].mean() > 2 * gains[image[..., 0] < 200].mean()
    np.testing.assert_allclose(saliency["side"][0], image[::-1] / 255 / 4)


def test_baselines_fit_a_linear_map_and_never_see_their_own_episode():
    rng = np.random.default_rng(0)
    episodes = np.arange(400) // 100
    features = rng.normal(size=(400, 2))
    targets = (features @ [2.0, -1.0] + 100 * (episodes == 0))[:, None, None]
    predictions = predict_baselines(features, targets, episodes, np.arange(100))
    np.testing.assert_allclose(predictions["linear"], targets[:100] - 100, atol=0.02)
    assert np.abs(predictions["state only"] - targets[:100] + 100).mean() < 0.3


@pytest.mark.parametrize("count", [2, 3, 4, 5, 30])
def test_interval_is_students_over_episodes(count):
    means = np.random.default_rng(0).normal(size=count)
    estimate = estimate_by_episode(means.repeat(50), np.arange(count).repeat(50))
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    assert np.ptp(estimate.interval) == pytest.approx(np.ptp(expected), rel=0.01)
    assert estimate.mean == pytest.approx(means.mean())
