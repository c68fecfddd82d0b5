"""The types that denoisers, samplers and backbones exchange."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class NoiseLevel(NamedTuple):
    """A time, with the coefficients of data and noise at that time.

    Sampling uses Python floats, so that tracing sees constants. Training uses tensors with one
    value per example, shaped ``(B, 1, ...)`` to broadcast against the data.
    """

    t: Any
    alpha: Any
    sigma: Any

    @property
    def scale(self) -> Any:
        """The standard deviation of unit-variance data at this level."""
        return (self.alpha**2 + self.sigma**2) ** 0.5


class Estimate(NamedTuple):
    """The decomposition of a point into ``alpha·clean + sigma·noise``, in the chart at that point."""

    clean: Tensor
    noise: Tensor
    variance_weight: Tensor | None = None
    """A learned reverse variance, from 0, the lower bound for any data, to 1, the variance for Gaussian data."""

    def compute_displacement(self, current_level: NoiseLevel, next_level: NoiseLevel) -> Tensor:
        """Return ``Δalpha·clean + Δsigma·noise``, which is both the DDIM step and the Euler step of EDM and flow."""
        alpha_delta = next_level.alpha - current_level.alpha
        sigma_delta = next_level.sigma - current_level.sigma
        return alpha_delta * self.clean + sigma_delta * self.noise


Denoiser = Callable[[Tensor, NoiseLevel, NoiseLevel], Estimate]
"""``(x, current_level, next_level) -> Estimate``. Only shortcut models use `next_level`."""

Constraint = Callable[[Tensor, NoiseLevel], Tensor]
"""``(x, level) -> x``: changes the iterate that has just reached `level`."""


class Context(NamedTuple):
    """What a backbone is conditioned on."""

    vector: Tensor
    """``(B, context_dim)``: a summary of everything that was observed."""
    tokens: Tensor | None = None
    """``(B, token_count, context_dim)``, for a backbone that attends to the encoders' tokens."""
    mask: Tensor | None = None
    """``(B, token_count)``: True for the tokens to attend to. None means all."""


Conditioning = Tensor | Context
"""`DiffusionModel` passes it to the backbone unchanged. A tensor is a context without tokens."""


def get_context_vector(context: Conditioning) -> Tensor:
    return context.vector if isinstance(context, Context) else context


def map_context(function: Callable[..., Tensor], context: Conditioning, *others: Any) -> Any:
    """Apply `function` to each tensor of `context`, together with the corresponding tensors of `others`."""
    if not isinstance(context, Context):
        return function(context, *others)
    parts = zip(context, *others, strict=True)
    return Context(*(None if tensors[0] is None else function(*tensors) for tensors in parts))  # type: ignore[arg-type]
