"""One feature of a dataset, read on demand."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from deftly.specs import Array, Modality


class Declaration(NamedTuple):
    """A feature's key and info.json entry in a LeRobot v3.0 dataset. LeRobot merges datasets only if they match."""

    key: str
    entry: Mapping[str, Any]


@dataclass(frozen=True)
class Feature:
    shape: tuple[int, ...]
    """The shape of one frame, as stored."""
    dtype: np.dtype
    read_episode: Callable[[int], Iterable[Array]]
    """Returns an episode's frames as an array, or for a camera optionally as a generator."""
    files: Callable[[int], Sequence[Path]] = lambda episode: ()
    """Returns an episode's source files, so that the cache can detect a change."""
    read_all: Callable[[], Array] | None = None
    """Returns all episodes concatenated, if that is faster or validates more than `read_episode`."""
    names: tuple[str, ...] | None = None
    units: tuple[str, ...] | None = None
    """One per dimension, like `names`."""
    declaration: Declaration | None = None
    read_from: Callable[[int, int], Iterable[Array]] | None = None
    """Returns a sensor's frames of an episode from a step on, if that is faster than skipping the earlier ones."""

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] == 3 and min(self.shape[1:]) >= 16

    @property
    def is_camera(self) -> bool:
        """Whether frames are RGB images."""
        return self.channels_first or (len(self.shape) == 3 and self.shape[2] == 3 and min(self.shape[:2]) >= 16)

    @property
    def modality(self) -> Modality | None:
        """The modality that the frame shape implies, or None for a vector."""
        if self.is_camera:
            return "image"
        if len(self.shape) == 2 and self.shape[0] >= 32 and self.shape[1] in (3, 6):
            return "point_cloud"
        return "depth" if len(self.shape) >= 2 and self.shape[2:] in ((), (1,)) and min(self.shape[:2]) >= 16 else None

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of one frame, as read: images are ``(H, W, 3)``."""
        return (*self.shape[1:], 3) if self.channels_first else self.shape


def create_concatenated_feature(array: Any, ends: Array, **feature_fields: Any) -> Feature:
    """Create a feature from a sliceable `array` ``(N, ...)`` of episodes whose exclusive ends are `ends`."""
    starts = np.concatenate([[0], ends[:-1]])
    feature_fields.setdefault("read_all", lambda: array[: int(ends[-1])])
    feature_fields.setdefault(
        "read_from",
        lambda episode, step: (
            array[row : row + 1][0] for row in range(int(starts[episode]) + step, int(ends[episode]))
        ),
    )
    return Feature(
        tuple(array.shape[1:]),
        array.dtype,
        lambda episode: array[int(starts[episode]) : int(ends[episode])],
        **feature_fields,
    )


def decode_image(content: Any, mode: str = "RGB") -> Array:
    """Decode PNG, JPEG or TIFF bytes, which may be padded, to ``(H, W, 3)`` uint8, or to ``(H, W)`` for depth."""
    with Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "TIFF")) as image:
        return np.asarray(image if image.mode.startswith(("I", "F")) else image.convert(mode))


def resize_image(image: Array, size: tuple[int, int]) -> Array:
    """Resize `image` ``(H, W, 3)`` uint8 to `size`, a height and a width, with antialiasing."""
    if image.shape[:2] == size:
        return image
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR, reducing_gap=2))
