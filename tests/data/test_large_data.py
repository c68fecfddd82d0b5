"""Data beyond the memory and cache limits gives the same training windows, and mixtures follow their weights."""

import gc

import numpy as np
import pytest
import torch

import deftly
from deftly.data import episode_frames, mapped
from deftly.errors import InputError
from deftly.features import demonstrations
from deftly.features.streams import cache_cameras
from toys import generate_reach_episodes


@pytest.fixture
def camera_data(tmp_path, monkeypatch):
    monkeypatch.setenv("DEFTLY_CACHE", str(tmp_path / "cache"))
    rng = np.random.default_rng(0)
    episodes = [
        {"image": rng.integers(256, size=(25, 32, 128, 3), dtype=np.uint8), "action": rng.normal(size=(25, 1))}
        for _ in range(4)
    ]
    return deftly.convert(episodes, tmp_path / "data", rate=10)


def read_windows(data, **options):
    windows = deftly.WindowDataset(data, **options)
    return windows.get_batch(torch.arange(len(windows)))


def list_cache_files(tmp_path):
    return {path: path.stat().st_ino for path in (tmp_path / "cache").rglob("*.frames")}


def test_selections_and_mixtures_read_the_entries_that_the_cache_command_wrote(camera_data, tmp_path):
    cache_cameras(camera_data, camera_data.cameras)
    files = list_cache_files(tmp_path)
    expected = read_windows(camera_data)["image"]
    torch.testing.assert_close(read_windows(camera_data, episodes="1:3")["image"], expected[25:75])
    torch.testing.assert_close(read_windows([camera_data[3:], camera_data[:1]])["image"][:25], expected[75:])
    assert list_cache_files(tmp_path) == files and len(files) == 4


@pytest.mark.parametrize("max_blocking_bytes", [0, 2**30])
def test_frames_that_do_not_fit_the_cache_are_decoded_on_demand(camera_data, tmp_path, monkeypatch, max_blocking_bytes):
    expected = read_windows(camera_data)
    (entry,) = deftly.clear_cache()
    gc.collect()
    monkeypatch.setenv("DEFTLY_CACHE_GB", f"{0.6 * entry.bytes / 1e9:.9f}")
    monkeypatch.setattr(episode_frames, "MAX_BLOCKING_BYTES", max_blocking_bytes)
    torch.testing.assert_close(read_windows(camera_data), expected)
    gc.collect()
    read_windows(camera_data, episodes="2:4")  # evicts the first two
    assert sum(path.stat().st_size for path in list_cache_files(tmp_path)) <= entry.bytes / 2


def test_mapped_vectors_equal_those_in_memory_and_their_sample_has_every_extreme(monkeypatch):
    episodes = generate_reach_episodes(60)
    episodes[17]["action"][5, 0] = 9
    options = {"symmetries": ["action[0] = -action[0]"], "trim_idle": True}
    expected = read_windows(episodes, **options)
    expected_model = deftly.build_model(episodes)
    for module in (mapped, demonstrations):
        monkeypatch.setattr(module, "MAX_MEMORY_BYTES", 100)
    assert mapped.is_mapped(deftly.WindowDataset(episodes).actions)
    torch.testing.assert_close(read_windows(episodes, **options), expected)
    monkeypatch.setattr(demonstrations, "MAX_SAMPLE_VALUES", 1000)
    model = deftly.build_model(episodes)
    assert model.action_transform.high[0] == 9
    torch.testing.assert_close(model.action_transform.low, expected_model.action_transform.low)


def test_size_limit_counts_only_the_selected_episodes(monkeypatch):
    episodes = generate_reach_episodes(10)
    monkeypatch.setattr(demonstrations, "MAX_VALUES", sum(values.size for values in episodes[0].values()))
    assert len(deftly.WindowDataset(episodes, episodes="0")) == len(episodes[0]["action"])
    with pytest.raises(InputError, match="the limit is"):
        deftly.WindowDataset(episodes)


def test_data_weights_set_each_datasets_fraction_of_a_batch():
    def create_part(value, episode_count):
        return deftly.open_dataset(
            [{"state": np.full((30, 1), value), "action": np.arange(30.0)[:, None]}] * episode_count
        )

    parts = [create_part(0.0, 9), create_part(1.0, 1)]
    windows = deftly.WindowDataset(parts, data_weights=[1, 3])
    for source in (windows, windows.to_device(torch.device("cpu"))):
        batch = source.sample_batch(4000, torch.Generator().manual_seed(0))
        assert batch["state"].mean() == pytest.approx(0.75, abs=0.03)
        assert batch["action"][:, 0].mean() == pytest.approx(14.5, abs=0.5)
    with pytest.raises(InputError, match="3 values for 2 datasets"):
        deftly.WindowDataset(parts, data_weights=[1, 2, 3])
