"""Hindsight relabeling (Andrychowicz et al. 2017): an episode segment demonstrates how to reach its final state."""

import numpy as np

from deftly.augmentation.base import Augmenter, EpisodeCopy
from deftly.data.dataset import Dataset
from deftly.errors import require, require_choice

GOAL_KEY = "goal"
MIN_SEGMENT_LENGTH = 8


class HindsightAugmenter(Augmenter):
    """Each copy is a random segment, whose goal is the value that the feature `achieved_key` has at its end."""

    def __init__(self, source: Dataset, achieved_key: str) -> None:
        require_choice("--goal", achieved_key, [*source.shapes, *source.aliases])
        self.source = source
        self.achieved_key = achieved_key
        self.goal_key = source.aliases.get(GOAL_KEY, GOAL_KEY)
        shape = source.feature(achieved_key).frame_shape
        goal_shape = source.shapes.get(self.goal_key, shape)
        require(
            goal_shape == shape,
            f"The dataset's feature {GOAL_KEY!r} has shape {goal_shape}, but --goal {achieved_key!r} has {shape}.",
        )

    def _relabel_segment(self, episode: int, start: int, stop: int, goal_step: int) -> EpisodeCopy:
        goal = self.source.read(self.achieved_key, episode)[goal_step]
        return EpisodeCopy({self.goal_key: np.broadcast_to(goal, (stop - start, *goal.shape))}, slice(start, stop))

    def create_original(self, episode: int) -> EpisodeCopy:
        if self.goal_key in self.source.shapes:
            return EpisodeCopy({})
        length = int(self.source.lengths[episode])
        return self._relabel_segment(episode, 0, length, length - 1)

    def create_copy(self, episode: int, global_copy_index: int, rng: np.random.Generator) -> EpisodeCopy:
        last_step = int(self.source.lengths[episode]) - 1
        if last_step <= MIN_SEGMENT_LENGTH:
            return self._relabel_segment(episode, 0, last_step + 1, last_step)
        stop = int(rng.integers(MIN_SEGMENT_LENGTH, last_step + 1))
        start = int(rng.integers(stop - MIN_SEGMENT_LENGTH + 1))
        return self._relabel_segment(episode, start, stop, stop)
