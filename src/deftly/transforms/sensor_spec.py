"""An observation that is not a vector, resolved against a dataset. Needs no torch."""

import math
from dataclasses import dataclass
from typing import Literal

from deftly.hub import PretrainedModel
from deftly.specs import ModalitySpec

TASK = "task"
"""The name under which a policy observes its instruction."""


@dataclass(frozen=True)
class SensorSpec:
    name: str
    key: str
    """The dataset feature that it is read from."""
    shape: tuple[int, ...]
    """Of one frame, as callers pass it."""
    modality: ModalitySpec
    input_kind: Literal["image", "depth", "point_cloud", "tokens", "text", "raw"]
    """What preprocessing produces. `tokens` are those of a frozen vision model, and `raw` is the frame itself."""
    encoder: str = ""
    """The specifier of its encoder component."""
    preprocessed_shape: tuple[int, ...] = ()
    """Of one frame after preprocessing, which is what training caches."""
    size: int = 0
    """The longest side, in pixels, of an image that is encoded."""
    frames: int = 1
    """How many of the latest frames are encoded."""
    model: PretrainedModel | None = None
    is_vision_language: bool = False
    """Whether `model` reads the image and the instruction together."""
    intrinsics: tuple[float, float, float, float] | None = None
    bounds: tuple[float, ...] | None = None
    """The minimum x, y and z of a point cloud's crop box, then the maximum."""
    origin: tuple[int, ...] | None = None
    """The state columns of the point that a point cloud is centered on."""
    is_goal: bool = False
    """Whether it shows the episode's last frame."""
    flips: tuple[str, ...] = ()
    """The image flip for each symmetry of the task."""
    augment: float = 1.0
    scene_augment: float = 0.0
    takes_instruction: bool = False
    """Whether the instruction modulates its encoder."""

    @property
    def is_cloud(self) -> bool:
        return self.input_kind == "point_cloud"

    @property
    def is_frozen(self) -> bool:
        """Whether preprocessing runs a pretrained vision model."""
        return self.input_kind == "tokens"

    @property
    def is_instruction(self) -> bool:
        """Whether it specifies the task, by text or by a goal image."""
        return self.is_goal or self.input_kind == "text"


def get_downsample_factor(shape: tuple[int, ...], size: int) -> int:
    """Return the integer factor that brings an image of `shape` to at most `size`. Integer pooling is exact."""
    return max(min(math.ceil(max(shape[:2]) / size), min(shape[:2]) // 8), 1)
