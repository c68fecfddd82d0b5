"""The observation history: the latest frames of an episode, stacked as a policy's input."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from deftly_runtime.specs import Array


def stack_history(frames: Sequence[Mapping[str, Array]], length: int) -> dict[str, Array]:
    """Stack the last `length` frames. If there are fewer, the first frame is repeated as padding.

    Args:
        frames: At least one ``{key: array}``, oldest first. The newest determines the keys, and supplies the value
            of a key that an older frame lacks, such as an image that was not rendered.
        length: The policy's `n_obs`.

    Returns:
        New arrays ``{key: (length, ...)}``, oldest first.
    """
    window = [frames[max(index, 0)] for index in range(len(frames) - length, len(frames))]
    return {key: np.array([frame.get(key, newest) for frame in window]) for key, newest in window[-1].items()}


class ObservationHistory:
    """A buffer of the last `length` frames. Iteration yields them oldest first."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._frames: deque[dict[str, Array]] = deque(maxlen=length)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return iter(self._frames)

    def append(self, frame: Mapping[str, Array]) -> None:
        """Store a copy of `frame`, since drivers reuse their buffers."""
        self._frames.append({key: value.copy() for key, value in frame.items()})

    def clear(self) -> None:
        self._frames.clear()

    def stack(self) -> dict[str, Array]:
        """Return new arrays ``{key: (length, ...)}``, as `stack_history` does. The history must not be empty."""
        return stack_history(self._frames, self.length)
