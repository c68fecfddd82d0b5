import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deftly.data.windows import WindowIndex


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 8))
def test_windows_never_cross_episodes(lengths, n_obs, horizon):
    episode_indices = np.repeat(np.arange(len(lengths)), lengths)
    current = np.arange(len(episode_indices))
    observation_indices, action_indices = WindowIndex(np.cumsum(lengths), n_obs, horizon).get_frame_indices(current)
    assert (episode_indices[observation_indices] == episode_indices[:, None]).all()
    assert (episode_indices[action_indices] == episode_indices[:, None]).all()
    assert np.array_equal(observation_indices[:, -1], current)
    assert np.array_equal(action_indices[:, 0], current)
