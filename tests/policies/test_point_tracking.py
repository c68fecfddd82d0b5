import numpy as np
import pytest
import torch
from scipy import ndimage

from deftly.policies.high_level.point_tracking import compute_tracks


def test_tracks_recover_a_known_translation():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(96, 96, 3)), (2, 2, 0), mode="wrap")
    frames = np.stack([np.roll(texture, (-step, 2 * step), (0, 1)) for step in range(5)])
    tracks = compute_tracks(torch.tensor(128 + 300 * frames).clamp(0, 255).byte(), [1, 3]) * 48  # in pixels
    assert tracks[0, 2:-2, 2:-2].flatten(0, 1).median(0).values == pytest.approx(np.array([[2, -1], [6, -3]]), abs=0.3)
    assert not tracks[-1].any()
