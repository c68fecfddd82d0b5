"""Random lighting, backgrounds and distractors."""

import numpy as np
import pytest
import torch

import deftly
import scenes
from deftly.transforms import scene_augmentation
from deftly.transforms.augmentation import shift_images
from deftly.transforms.scene_augmentation import SceneAugmentation

SPOT_COLOR = np.uint8([230, 40, 40])


def fit_augmentation(images, key=""):
    augmentation = SceneAugmentation(1.0)
    augmentation.fit_statistics(torch.from_numpy(images), key)
    return augmentation, torch.from_numpy(images)[:, None]


def test_only_the_background_is_repainted_and_an_examples_frames_match(monkeypatch):
    monkeypatch.setattr(scene_augmentation, "RELIT_FRACTION", 0)
    images = np.stack([scenes.render_image(spot) for spot in scenes.sample_positions(100, 0)])
    augmentation, frames = fit_augmentation(images)
    first, second = augmentation(frames.repeat(1, 2, 1, 1, 1), torch.Generator().manual_seed(0)).unbind(1)
    torch.testing.assert_close(first, second)
    changes = np.abs(first.numpy() - images).max(-1)
    assert changes[(images == SPOT_COLOR).all(-1)].max() < 1e-3
    assert 0.4 < (changes > 10).any((1, 2)).mean() < 0.75


def test_an_object_that_often_fills_the_view_is_not_background():
    images = np.stack([scenes.render_image(spot) for spot in scenes.sample_positions(32, 0)])
    images[::2, :24] = SPOT_COLOR  # as in a wrist camera, after the grasp
    augmentation, frames = fit_augmentation(images)
    np.testing.assert_array_equal(augmentation.compute_mask(frames)[:, 0], (images != SPOT_COLOR).any(-1))


def test_a_scene_without_a_dominant_color_is_only_relit():
    images = np.random.default_rng(0).integers(256, size=(32, 24, 24, 3), dtype=np.uint8)
    augmentation, frames = fit_augmentation(images)
    assert augmentation.compute_mask(frames).mean() < 0.02
    assert augmentation(frames, torch.Generator().manual_seed(0)).isfinite().all()


@pytest.mark.parametrize(("max_offset", "key", "is_fixed"), [(1, "top", True), (40, "top", False), (1, "wrist", False)])
def test_only_a_fixed_camera_gets_the_full_shifts(max_offset, key, is_fixed):
    rng = np.random.default_rng(0)
    table = rng.integers(256, size=(20, 20, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
    images = np.stack([table[y : y + 32, x : x + 40] for y, x in rng.integers(max_offset, size=(32, 2))])
    scale = fit_augmentation(images, key)[0].shift_scale
    ramp = torch.arange(100, dtype=torch.uint8).expand(200, 1, 8, 100)[..., None]
    shifts = shift_images(ramp, torch.Generator().manual_seed(0), 2, scale)[:, 0, 4, 50, 0].int() - 50
    assert shifts.max() == -shifts.min() == (6 if is_fixed else 2)


@pytest.mark.slow
def test_scene_augmentation_transfers_to_another_background(tmp_path, quickly):
    def render_on_stripes(spot):
        image = scenes.render_image(spot)
        stripes = np.where(np.arange(40)[:, None] // 4 % 2, np.uint8([200, 190, 120]), np.uint8([30, 90, 40]))
        return np.where((image == SPOT_COLOR).all(-1, keepdims=True), image, stripes)

    errors = {}
    for strength in (0, 1):
        episodes = scenes.generate_episodes({"image": scenes.render_image})
        deftly.train(episodes, tmp_path / str(strength), **scenes.TRAINING_OPTIONS, steps=400, scene_augment=strength)
        errors[strength] = scenes.compute_rmse(deftly.load(tmp_path / str(strength)), {"image": render_on_stripes})
    assert errors[1] < min(0.2, errors[0] / 1.5)
