"""Specifications of a policy's inputs and outputs."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ActionKind = Literal["position", "delta", "velocity", "unknown"]
Modality = Literal["image", "depth", "point_cloud", "text"]


@dataclass(frozen=True)
class ActionDim:
    """One dimension of an action.

    `kind` determines the hold action: repeat a ``position``; send zero for a ``delta`` or ``velocity``.
    """

    name: str
    unit: str = "unknown"
    kind: ActionKind = "unknown"

    @property
    def is_rate(self) -> bool:
        """Whether it is a delta or a velocity, whose hold action is zero."""
        return self.kind in ("delta", "velocity")


@dataclass(frozen=True)
class ModalitySpec:
    """The modality of an observation that is not a state vector."""

    kind: Modality
    typical: tuple[float, ...] = ()
    """The median magnitude of depths; or of a point cloud's coordinates, then its colors. 0 if a frame may be empty."""
    frames: int | None = None
    """The number of latest frames of the history that the policy uses. None means all."""

    def example(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Sample a random frame of `shape` that passes validation, for timing or comparing policies."""
        frame = rng.uniform(0.5, 1.5, shape).astype(np.float32)
        if self.kind == "image":
            return (128 * frame).astype(np.uint8)
        magnitudes = np.array(self.typical or [1], np.float32)
        return frame * (magnitudes.repeat(3) if self.kind == "point_cloud" else magnitudes)


@dataclass(frozen=True)
class PolicySpec:
    """The interface between a policy and the robot or simulator that it controls."""

    observations: dict[str, tuple[int, ...]]
    """The shape of one frame of each observation key."""
    actions: tuple[ActionDim, ...]
    rate: float | None
    """The control rate in Hz, if known."""
    n_obs: int
    """Frames of history in one request, oldest first."""
    horizon: int
    """Actions predicted per chunk; the first is for the control step of the newest frame."""
    n_executed: int
    """Actions executed before the next chunk is sampled."""
    noise_draws: int | None = None
    """The leading axis of `noise` for a stochastic sampler; None for a deterministic one."""
    noise_size: int | None = None
    """The last axis of `noise`, where rotations make it differ from the number of action dimensions."""
    modalities: dict[str, ModalitySpec] = field(default_factory=dict)
    past_action_count: int = 0
    """Actions before the newest frame that are also generated, then discarded. They lengthen `noise`."""

    def chunk_shape(self, batch_size: int) -> tuple[int, int, int]:
        return batch_size, self.horizon, len(self.actions)

    def noise_shape(self, batch_size: int) -> tuple[int, ...]:
        shape = (batch_size, self.past_action_count + self.horizon, self.noise_size or len(self.actions))
        return shape if self.noise_draws is None else (self.noise_draws, *shape)
