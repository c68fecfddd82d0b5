"""The interface of backbones. Needs no torch."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import nn


class BackboneShape(NamedTuple):
    """The dimensions that a backbone is built for."""

    length: int
    """The number of steps in a sample."""
    input_dim: int
    output_dim: int
    width: int
    """--width, which is also the size of the context vector and of each context token."""
    depth: int
    """--depth."""
    has_tokens: bool = False
    """Whether `context.tokens` is set."""


class BackboneConfig(Protocol):
    """A component of the kind ``backbone``.

    Optional class attributes: `default_width` (128), `default_depth` (4), and `attends_to_tokens` (False), which asks
    for the encoders' tokens. An optional method ``validate_size(width, depth)`` may raise `InputError`.
    """

    def build_module(self, shape: BackboneShape) -> "nn.Module":
        """Return a module whose ``forward(sample, time, context)`` returns ``(B, length, output_dim)``.

        `sample` is ``(B, length, input_dim)``, `time` is ``(B or 1, 2)``, and `context` is a `Context`.
        """
