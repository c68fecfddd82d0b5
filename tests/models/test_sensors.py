"""Images, depth maps and point clouds: preprocessing, augmentation and encoders."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import deftly
import scenes
from deftly.errors import InputError
from deftly.features.crop_bounds import find_motion_bounds
from deftly.features.demonstrations import read_demonstrations
from deftly.inference.loading import load_for_data
from deftly.inference.source import open_policy
from deftly.models.encoders.point_cloud import PointNet, apply_rotary_embedding
from deftly.runs.directory import RunDirectory
from deftly.specs import ModalitySpec
from deftly.transforms import augmentation
from deftly.transforms.image import Downsample
from deftly.transforms.point_cloud import CropAndSamplePoints
from deftly.transforms.sensor_spec import SensorSpec
from scenes import TRAINING_OPTIONS

RENDERERS = {
    "front": scenes.render_image,
    "wrist": lambda spot: scenes.render_image(spot, 97, 130),
    "depth": scenes.render_depth,
    "points": scenes.render_point_cloud,
    "force": lambda spot: spot[:1] / 10,
}


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEFTLY_CACHE", str(tmp_path_factory.mktemp("cache")))
        deftly.train(
            scenes.generate_episodes(RENDERERS, 30),
            path,
            **TRAINING_OPTIONS,
            obs=list(RENDERERS),
            steps=30,
            image_size=48,
        )
    return path


@pytest.mark.parametrize(
    ("render", "options"),
    [
        (scenes.render_image, {}),
        pytest.param(scenes.render_depth, {}, marks=pytest.mark.slow),
        pytest.param(
            scenes.render_depth, {"intrinsics": "depth=40,40,19.5,15.5", "cloud_points": 128}, marks=pytest.mark.slow
        ),
        (scenes.render_point_cloud, {}),
        pytest.param(scenes.render_point_cloud, {"encoders": "local-pointnet"}, marks=pytest.mark.slow),
        pytest.param(scenes.render_point_cloud, {"encoders": "scene-tokens"}, marks=pytest.mark.slow),
    ],
)
def test_encoder_learns_localization(tmp_path, quickly, render, options):
    key = "points" if render is scenes.render_point_cloud else "depth" if render is scenes.render_depth else "eye"
    deftly.train(scenes.generate_episodes({key: render}), tmp_path, **TRAINING_OPTIONS, obs=key, steps=250, **options)
    assert scenes.compute_rmse(deftly.load(tmp_path, compiled=False), {key: render}) < 0.2


@pytest.mark.slow
def test_goal_image_determines_the_action(tmp_path, quickly):
    data = [
        {"eye": np.stack([scenes.render_image((0, 0)), scenes.render_image(spot)]), "action": np.stack([spot] * 2)}
        for spot in scenes.sample_positions(120, 0)
    ]
    deftly.train(data, tmp_path, **TRAINING_OPTIONS, obs="eye", goal="eye", steps=250)
    sensors = {"eye": lambda spot: scenes.render_image((0, 0)), "goal": scenes.render_image}
    assert scenes.compute_rmse(deftly.load(tmp_path, compiled=False), sensors) < 0.2


def test_cached_eager_and_compiled_preprocessing_match(mixed_run):
    data = deftly.open_dataset(scenes.generate_episodes(RENDERERS, 3))
    source = open_policy(mixed_run)
    features = source.policy.get_features()
    demos = read_demonstrations(data, features.observations, features.action, [0, 1, 2])
    cached, streams = load_for_data(source, demos)
    noise = np.random.default_rng(0).normal(size=cached.spec.noise_shape(3))
    expected = cached.predict({key: streams[key][np.arange(6).reshape(3, 2)] for key in RENDERERS}, noise)
    for compiled in (True, False):
        actions = deftly.load(mixed_run, compiled=compiled).predict(
            scenes.build_history(RENDERERS, scenes.sample_positions(3, 0)), noise
        )
        np.testing.assert_allclose(actions, expected, atol=1e-4)


def test_report_shows_the_preprocessed_inputs(mixed_run):
    assert "What the network sees" in RunDirectory(mixed_run).report.read_text()
    sensors = open_policy(mixed_run).policy.get_features().sensors
    assert [sensor.preprocessed_shape for sensor in sensors[:2]] == [(32, 40, 3), (32, 43, 3)]


@pytest.mark.parametrize(
    ("key", "corrupt", "message"),
    [
        ("front", lambda frame: frame / 255, "'front' is float64.*uint8"),
        ("front", lambda frame: frame.astype(np.float32), "'front' is float32"),
        ("front", lambda frame: frame.transpose(2, 0, 1), "'front'.*channel-first"),
        ("wrist", lambda frame: frame[::2, ::2], "'wrist'.*resolution"),
        ("depth", lambda frame: frame * 1000, "depths of 'depth'.*unit"),
        ("depth", lambda frame: frame * np.nan, "'depth' is empty"),
        ("points", lambda frame: frame * 1000, "coordinates of 'points'.*unit"),
        ("points", lambda frame: frame[:50], "Pad a smaller cloud"),
    ],
)
def test_invalid_frame_is_rejected_by_key(mixed_run, key, corrupt, message):
    frame = {name: render(np.float32([0.5, 0])) for name, render in RENDERERS.items()}
    with pytest.raises(InputError, match=message):
        deftly.load(mixed_run).act(frame | {key: corrupt(frame[key])})


def test_missing_depths_and_points_are_accepted(mixed_run):
    frame = {name: render(np.float32([0.5, 0])) for name, render in RENDERERS.items()}
    frame["depth"][::3] = np.nan
    frame["points"][::2] = np.nan
    assert np.isfinite(deftly.load(mixed_run).act(frame)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoders": "vit"}, "Unknown encoder"),
        ({"encoders": "front=pointnet"}, "'front' has the modality image"),
        ({"encoders": "side=cnn"}, "names 'side'"),
        ({"crop": "points=5,5,5,6,6,6"}, "No point of 'points'"),
        ({"intrinsics": "depth=500,500,320,240"}, "do not fit its 40×32"),
        ({"goal": "points"}, "Unknown goal camera"),
    ],
)
def test_options_incompatible_with_the_sensors_are_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        deftly.train(scenes.generate_episodes(RENDERERS, 3), tmp_path, obs=list(RENDERERS), **options)


@given(st.integers(2, 5), st.integers(8, 12), st.integers(8, 12))
def test_downsampling_matches_the_pillow_box_filter(factor, rows, columns):
    frame = np.random.default_rng(rows).integers(256, size=(rows * factor, columns * factor, 3), dtype=np.uint8)
    sensor = SensorSpec("eye", "eye", frame.shape, ModalitySpec("image"), "image", size=max(rows, columns))
    downsampled = Downsample(sensor)(torch.from_numpy(frame)[None])[0].numpy()
    assert np.abs(downsampled.astype(int) - np.asarray(Image.fromarray(frame).reduce(factor))).max() <= 1


def test_deprojected_points_project_back_onto_the_depth_map():
    depth = scenes.render_depth((0.2, 0.3))
    depth[3, 4] = 0
    depth[5, 6] = np.nan
    points = deftly.depth_to_cloud(depth, scenes.INTRINSICS)
    columns, rows = (40 * points[:, :2] / points[:, 2:] + scenes.INTRINSICS[2:]).round().astype(int).T
    assert len(points) == depth.size - 2
    np.testing.assert_array_equal(depth[rows, columns], points[:, 2])
    sensor = SensorSpec(
        "eye",
        "eye",
        depth.shape,
        ModalitySpec("depth"),
        "point_cloud",
        "pointnet",
        (50, 3),
        intrinsics=scenes.INTRINSICS,
    )
    sampled = CropAndSamplePoints(sensor)(torch.from_numpy(depth)[None])[0].numpy()
    assert np.abs(sampled[:, None] - points).sum(-1).min(1).max() < 1e-6


def test_automatic_bounds_keep_moving_points_and_drop_a_distant_wall():
    wall = np.random.default_rng(0).uniform([-5, 6, 0], [5, 6.01, 3], (500, 3))
    bounds = np.reshape(
        find_motion_bounds(np.r_[scenes.render_point_cloud(spot), wall] for spot in scenes.sample_positions(30, 0)),
        (2, 3),
    )
    assert (bounds[0] < [-0.9, -0.9, 0.3]).all()
    assert (bounds[1] > [0.9, 0.9, 0.5]).all()
    assert bounds[1, 1] < 3


def test_image_shift_varies_by_example_and_not_by_frame():
    frames = torch.zeros(32, 2, 64, 64, 3, dtype=torch.uint8)
    frames[:, :, 30, 20] = 255
    positions = (
        augmentation.shift_images(frames, torch.Generator().manual_seed(0), 1.0)[..., 0].nonzero()[:, 2:].view(32, 2, 2)
    )
    assert (positions[:, 0] == positions[:, 1]).all()
    assert (positions - torch.tensor([30, 20])).abs().max() == 2
    assert len(positions[:, 0].unique(dim=0)) > 10


def test_pointnet_is_permutation_invariant():
    torch.manual_seed(0)
    points = torch.randn(2, 50, 3)
    network = PointNet(3)
    torch.testing.assert_close(network.pool_tokens(network(points)), network.pool_tokens(network(points.flip(1))))


def test_rotary_attention_is_translation_invariant():
    torch.manual_seed(0)
    points = torch.randn(2, 50, 3)
    query, key = torch.randn(2, 2, 4, 50, 24)

    def compute_logits(positions):
        return apply_rotary_embedding(query, positions) @ apply_rotary_embedding(key, positions).mT

    translated = points + torch.tensor([1, -2, 0.5])
    torch.testing.assert_close(compute_logits(points), compute_logits(translated), atol=1e-3, rtol=0)
