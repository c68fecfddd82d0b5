"""One batch's denoising problem, and the interface through which guides change it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from deftly.diffusion.solver import Solver
from deftly.diffusion.types import Constraint, Denoiser, NoiseLevel
from deftly.geometry.spaces import Space


@dataclass(frozen=True)
class ActionCodec:
    """Converts between action chunks ``(B, horizon, A)`` in the data's units and a policy's samples ``(B, T, C)``."""

    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    space: Space
    denoises_actions: bool = True
    """If False, `encode` is only a normalization, and guides must act on the finished chunk."""
    past_action_count: int = 0
    """The leading steps of a sample that precede the chunk."""
    channel_mask: Tensor | None = None
    """``(C,)``: 1 for the channels that hold actions. None means all."""

    def expand_step_weights(self, weights: Tensor) -> Tensor:
        """Turn `weights` ``(B, horizon)`` of the chunk's steps into weights that broadcast against a sample."""
        expanded = nn.functional.pad(weights, (self.past_action_count, 0))[..., None]
        return expanded if self.channel_mask is None else expanded * self.channel_mask


class Guide:
    """Changes how any policy samples. Each hook does nothing by default."""

    def get_prefix(self) -> tuple[Tensor, Tensor] | None:
        """Return actions ``(B, horizon, A)``, and a mask ``(B, horizon)`` of those that are certain to execute."""
        return None

    def shift_source(self, source: Tensor, codec: ActionCodec) -> Tensor:
        """Change the scaled noise that denoising starts from."""
        return source

    def wrap_denoiser(self, denoiser: Denoiser, codec: ActionCodec) -> Denoiser:
        return denoiser

    def constrain_iterate(self, x: Tensor, level: NoiseLevel, source: Tensor, codec: ActionCodec) -> Tensor:
        """Change the iterate `x` that has just reached `level`, on the path that started from `source`."""
        return x

    def correct_actions(self, actions: Tensor, codec: ActionCodec) -> Tensor:
        """Change the finished chunk ``(B, horizon, A)``."""
        return actions

    def repeat_batch(self, count: int) -> Self:
        """Return this guide for `count` copies of the batch, laid out as `repeat_batch` does."""
        return self


def repeat_batch(tensor: Tensor, count: int) -> Tensor:
    """Return `count` copies of `tensor` ``(B, ...)``, one after another: ``(count · B, ...)``."""
    return tensor.expand(count, *tensor.shape).flatten(0, 1)


def correct_actions(actions: Tensor, codec: ActionCodec, guides: Sequence[Guide]) -> Tensor:
    for guide in guides:
        actions = guide.correct_actions(actions, codec)
    return actions


@dataclass(frozen=True)
class DenoisingProblem:
    """A diffusion policy, conditioned on one batch of observations."""

    denoiser: Denoiser
    solver: Solver
    codec: ActionCodec
    build_source: Callable[[Tensor], Tensor] = lambda noise: noise
    """Turns scaled Gaussian noise into what the paths start from."""

    def with_guides(self, guides: Sequence[Guide]) -> "DenoisingProblem":
        """Return the problem with the guides' changes to the source and to the denoiser."""
        denoiser = self.denoiser
        for guide in guides:
            denoiser = guide.wrap_denoiser(denoiser, self.codec)

        def build_source(noise: Tensor) -> Tensor:
            source = self.build_source(noise)
            for guide in guides:
                source = guide.shift_source(source, self.codec)
            return source

        return replace(self, denoiser=denoiser, build_source=build_source)

    def sample(self, noise: Tensor, guides: Sequence[Guide] = ()) -> Tensor:
        """Run the solver from standard normal `noise`, and return the sample ``(B, T, C)``."""
        problem = self.with_guides(guides)
        solver = self.solver
        source = problem.build_source(solver.get_initial_noise(noise))

        def apply_constraints(x: Tensor, level: NoiseLevel) -> Tensor:
            for guide in guides:
                x = guide.constrain_iterate(x, level, source, self.codec)
            return x

        constraint: Constraint = apply_constraints
        return solver.sample(
            problem.denoiser, noise, constraint, solver.space.map_gaussian(solver.levels[0].scale * source)
        )

    def sample_actions(self, noise: Tensor, guides: Sequence[Guide] = ()) -> Tensor:
        """`sample`, decoded to actions ``(B, horizon, A)``."""
        return correct_actions(self.codec.decode(self.sample(noise, guides)), self.codec, guides)
