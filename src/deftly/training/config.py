"""The trainer's options. Needs no torch."""

from dataclasses import dataclass, replace
from typing import Literal

from deftly.errors import require, require_range

CHECKPOINT_SECONDS = 10.0


@dataclass(frozen=True)
class TrainingConfig:
    """Optimization. Together with the data, these options determine the weights."""

    steps: int | None = None
    """Optimizer steps. Default: 4000; with cameras, point clouds or rewards, more for a larger dataset."""
    batch_size: int | None = None
    """Examples per step, over all processes. Default: 512; 32 with a camera, and 64 with depth maps or point clouds."""
    optimizer: Literal["auto", "muon", "adamw"] = "auto"
    """auto selects Muon, except for networks so large that it would cost more than the rest of the step."""
    learning_rate: float | None = None
    """The peak rate, between a short warm-up and a cosine decay to zero. Default: 0.003, or 0.0003 for adamw."""
    weight_decay: float = 0.1
    """Decoupled decay of the weight matrices."""
    ema_decay: float = 0.995
    """The decay of the exponential moving average (EMA) of the weights, which the run uses for inference."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype of matrix products. auto selects bfloat16 where the hardware supports it natively."""
    seed: int = 0
    """Seeds the initial weights, the batches and the noise."""
    gradient_accumulation: int | None = None
    """Into how many parts each batch is split, which are computed in turn to save memory. Default: 1."""

    def __post_init__(self) -> None:
        steps, batch_size = self.get_steps_and_batch_size()
        require_range("steps", steps, 1, 100_000_000)
        require_range("batch_size", batch_size, 1, 65_536)
        require(
            self.learning_rate is None or 0 < self.learning_rate < float("inf"),
            f"learning_rate must be positive, not {self.learning_rate}.",
        )
        if self.gradient_accumulation is not None:
            require_range("gradient_accumulation", self.gradient_accumulation, 1, 65_536)
        require_range("weight_decay", self.weight_decay, 0, 10)
        require_range("ema_decay", self.ema_decay, 0, 1)
        require_range("seed", self.seed, 0, 2**32 - 1)

    def get_steps_and_batch_size(self) -> tuple[int, int]:
        """Return the step count and the batch size, with defaults filled in."""
        return 4000 if self.steps is None else self.steps, 512 if self.batch_size is None else self.batch_size

    def with_defaults(self, steps: int, batch_size: int) -> "TrainingConfig":
        return replace(self, steps=self.steps or steps, batch_size=self.batch_size or batch_size)
