"""The interface between an augmentation method and the job that writes its episodes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from deftly.specs import Array


class EpisodeCopy(NamedTuple):
    """An output episode, described by its differences from the source episode."""

    changed_features: Mapping[str, Iterable[Array]]
    """The value at each step of every added or replaced feature."""
    steps: slice = slice(None)
    """The source steps from which all other features are copied."""
    tasks: Sequence[str] | None = None
    """The instruction at each step, or None to keep the source's."""


class Augmenter:
    """An augmentation method. Its constructor validates the options against the dataset, before any file is written."""

    preserves_rewards = False
    """Whether the source episode's rewards are valid for its copies."""
    input_fingerprint: object = None
    """Identifies inputs other than the dataset and the options, so that a resumed job detects a change in them."""

    def create_original(self, episode: int) -> EpisodeCopy:
        return EpisodeCopy({})

    def create_copy(self, episode: int, global_copy_index: int, rng: np.random.Generator) -> EpisodeCopy:
        """Augment `episode`. `global_copy_index` enumerates the copies of all episodes."""
        raise NotImplementedError
