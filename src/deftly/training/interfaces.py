"""What the trainer takes: something with a loss, and something that yields batches."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]


class BatchSource(Protocol):
    """Dataset windows, or a replay buffer."""

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> Batch:
        """Return `batch_size` examples. All randomness must come from `generator`, so that resuming is exact."""


def move_source(source: object, device: torch.device) -> BatchSource | None:
    """Return a copy of `source` that samples on `device`, if it has a method `to_device` and fits there."""
    return source.to_device(device) if hasattr(source, "to_device") else None


class LossOutput(NamedTuple):
    loss: Tensor
    """The scalar to minimize."""
    metrics: Mapping[str, Tensor]
    """Named scalars for the log."""


def sum_losses(**terms: Tensor) -> LossOutput:
    """Return the sum of scalar `terms`, with each as a metric."""
    first, *others = terms.values()
    return LossOutput(sum(others, first), terms)


class Algorithm[P: nn.Module](nn.Module):
    """A training objective for `policy`. It owns what only training needs: critics, teachers and target networks.

    Checkpoints hold the whole algorithm, and the final weights only the EMA of `policy`.
    """

    policy: P
    is_replayable = False
    """Whether `compute_loss` runs the same operations on batches of one shape at every step, whatever `step` or other
    Python state holds. Training then waits for the device only to log, and CUDA replays a recorded step."""
    step = 0
    """The index of the current optimizer step. The trainer sets it."""
    step_count = 0
    """The total number of steps. The trainer sets it."""

    def __init__(self, policy: P) -> None:
        super().__init__()
        self.policy = policy
        self._ema_reference: list[Self] = []  # in a list, so that it is not registered as a submodule

    @property
    def target_network(self) -> Self:
        """The EMA copy of this algorithm during training, and otherwise the algorithm itself."""
        return self._ema_reference[0] if self._ema_reference else self

    def set_target_network(self, ema_algorithm: Self | None) -> None:
        self._ema_reference = [] if ema_algorithm is None else [ema_algorithm]

    def fit_statistics(self, dataset: Any) -> None:
        """Fit normalizers and other buffers to the training data, before the first step."""
        self.policy.fit_statistics(dataset)  # type: ignore[operator]

    def compute_loss(self, batch: Batch, generator: torch.Generator) -> LossOutput | Tensor:
        """Return the loss of `batch`. All randomness must come from `generator`."""
        raise NotImplementedError
