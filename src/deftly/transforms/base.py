"""The interface of the transforms that --transforms adds."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from deftly.features.windows import DemonstrationWindows


class Transform(nn.Module):
    """A deterministic, shape-preserving map that runs in training and in the exported graph. Override any method.

    It acts in the data's units, before the built-in normalization. Its buffers are saved with the weights.
    """

    def fit_statistics(self, dataset: "DemonstrationWindows") -> None:
        """Fit buffers to the untransformed training data. `dataset.iterate_batches()` yields every window."""

    def transform_batch(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a new dict with the keys of `batch`.

        Every vector observation ``(B, frames, ...)`` is present. Preprocessed sensor frames and
        ``action (B, horizon, A)`` may be absent.
        """
        return batch

    def invert_actions(self, actions: Tensor, observation: dict[str, Tensor]) -> Tensor:
        """Undo `transform_batch` for `actions`, given the latest untransformed vector observations ``(B, 1, ...)``."""
        return actions


class OffsetTransform(Transform):
    """A projection that applies both to training targets and to generated chunks, so it needs no inverse."""

    def project_offsets(self, offsets: Tensor) -> Tensor:
        """Map `offsets` ``(B, horizon, C)``: the actions relative to the state, with rotations in 6D form."""
        raise NotImplementedError
