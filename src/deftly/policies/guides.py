"""Guides that work on any policy: a prefix to continue, fixed actions, and a cost."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from deftly.diffusion.guides import apply_cost_guidance, build_inpainting_constraint, inpaint_prefix
from deftly.diffusion.types import Denoiser, NoiseLevel
from deftly.policies.denoising import ActionCodec, Guide, repeat_batch


@dataclass(frozen=True)
class PrefixGuide(Guide):
    """Draws the chunk towards `actions` ``(B, horizon, A)`` by `weights` ``(B, horizon)``, from 0 to 1."""

    actions: Tensor
    weights: Tensor

    def get_prefix(self) -> tuple[Tensor, Tensor] | None:
        return self.actions, self.weights >= 1

    def wrap_denoiser(self, denoiser: Denoiser, codec: ActionCodec) -> Denoiser:
        if not codec.denoises_actions:
            return denoiser
        return inpaint_prefix(
            denoiser, codec.space, codec.encode(self.actions), codec.expand_step_weights(self.weights)
        )

    def correct_actions(self, actions: Tensor, codec: ActionCodec) -> Tensor:
        if codec.denoises_actions:
            return actions
        return codec.decode(torch.lerp(codec.encode(actions), codec.encode(self.actions), self.weights[..., None]))

    def repeat_batch(self, count: int) -> Self:
        return replace(self, actions=repeat_batch(self.actions, count), weights=repeat_batch(self.weights, count))


@dataclass(frozen=True)
class FixedActionGuide(PrefixGuide):
    """Holds the steps whose weight is 1 at `actions`, and inpaints the others."""

    def get_prefix(self) -> None:
        """Fixed steps need not lead the chunk."""

    def wrap_denoiser(self, denoiser: Denoiser, codec: ActionCodec) -> Denoiser:
        # A curved space has no weighted sum of data and noise to hold the iterate on.
        return denoiser if codec.space.is_flat else super().wrap_denoiser(denoiser, codec)

    def constrain_iterate(self, x: Tensor, level: NoiseLevel, source: Tensor, codec: ActionCodec) -> Tensor:
        if not codec.space.is_flat:
            return x
        mask = codec.expand_step_weights(self.weights) > 0
        return build_inpainting_constraint(codec.encode(self.actions), mask, source)(x, level)

    def correct_actions(self, actions: Tensor, codec: ActionCodec) -> Tensor:
        # Decoding may have moved them: onto a spline, or into the range of one member of several.
        return torch.where(self.weights[..., None] > 0, self.actions, actions)


@dataclass(frozen=True)
class CostGuide(Guide):
    """Follows the gradient of `cost`, which maps chunks ``(B, horizon, A)`` to ``(B,)``. It needs a score."""

    cost: Callable[[Tensor], Tensor]

    def wrap_denoiser(self, denoiser: Denoiser, codec: ActionCodec) -> Denoiser:
        return apply_cost_guidance(denoiser, lambda sample: self.cost(codec.decode(sample)))
