"""Batches of training windows, with cameras served from the frame cache."""

from collections.abc import Sequence

import numpy as np

from deftly.data.dataset import ACTION, Dataset
from deftly.data.episode_frames import open_camera
from deftly.data.windows import WindowIndex
from deftly.errors import require_choice
from deftly.specs import Array


class WindowLoader:
    """Loads batches of windows, with one window per step of the dataset.

    A batch maps each of `keys` to ``(B, n_obs, ...)``, and ``action`` to ``(B, horizon, A)``.

    Args:
        data: The dataset.
        keys: The observation features.
        n_obs: The number of observation steps, ending at the window's step.
        horizon: The number of action steps, starting at the window's step.
        size: The height and width in pixels to resize every camera to. By default, the stored size.

    Raises:
        InputError: If `data` lacks one of `keys`, or the action.
    """

    def __init__(
        self, data: Dataset, keys: Sequence[str], n_obs: int = 2, horizon: int = 16, size: tuple[int, int] | None = None
    ) -> None:
        for key in (*keys, ACTION):
            require_choice("feature", key, [*data.shapes, *data.aliases])
        self._windows = WindowIndex(data.ends, n_obs, horizon)
        self._actions = data.read(ACTION)
        self._observations = {
            key: open_camera(data, key, size) if data.feature(key).is_camera else data.read(key) for key in keys
        }

    def __len__(self) -> int:
        return len(self._windows)

    def take(self, index: Array) -> dict[str, Array]:
        """Return the batch of the windows at `index` ``(B,)``."""
        observation_indices, action_indices = self._windows.get_frame_indices(np.asarray(index))
        return {key: values[observation_indices] for key, values in self._observations.items()} | {
            ACTION: self._actions[action_indices]
        }

    def sample(self, batch_size: int, rng: np.random.Generator) -> dict[str, Array]:
        """Return a batch of `batch_size` windows, sampled uniformly with replacement."""
        return self.take(rng.integers(len(self), size=batch_size))
