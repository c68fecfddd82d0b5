import numpy as np

from deftly.algorithms.hierarchical.segmentation import find_next_marked, find_pauses
from deftly.data.events import find_crossings


def test_noisy_gripper_gives_one_crossing_and_none_at_an_episode_boundary():
    gripper = np.r_[0, 0, 0.49, 0.52, 0.48, 1, 1, 1, 0, 0, 0, 1][:, None]
    ends = np.array([8, 12])
    mask = find_crossings(gripper, ends)
    assert np.flatnonzero(mask).tolist() == [5, 11]
    assert find_next_marked(mask, ends, 2).tolist() == [5] * 4 + [7] * 4 + [11] * 4


def test_pause_is_marked_at_its_first_frame():
    path = np.r_[0, 1, 2, 2, 2, 3, 4, 5][:, None]
    assert np.flatnonzero(find_pauses(path, np.array([8]))).tolist() == [3]
