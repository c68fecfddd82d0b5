"""Samples several candidate chunks from any policy, and selects among them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deftly.policies.denoising import Guide, repeat_batch
from deftly.policies.guides import PrefixGuide

if TYPE_CHECKING:
    from deftly.policies.base import Observation, PolicyModel

TIE_TOLERANCE = 1e-4
"""Candidates whose scores are within this relative distance of the best count as equal, and the first is taken."""


def sample_candidates(
    policy: "PolicyModel", observation: "Observation", noise: Tensor, guides: Sequence[Guide], count: int
) -> Tensor:
    """Return `count` chunks for each observation, ``(count, B, horizon, A)``.

    Args:
        noise: ``(count · draws, B, T, C)``, at least as large on every axis as the policy's own.
    """
    spec = policy.spec
    length, channels = spec.noise_shape(1)[-2:]
    noise = noise.unflatten(0, (-1, count))[: spec.noise_draws or 1, ..., -length:, :channels].flatten(1, 2)
    repeated = {name: repeat_batch(observation[name], count) for name in spec.observations}
    guides = [guide.repeat_batch(count) for guide in guides]
    return policy.sample_actions(repeated, noise if spec.noise_draws else noise[0], guides).unflatten(0, (count, -1))


def select_best(candidates: Tensor, scores: Tensor, guides: Sequence[Guide] = ()) -> Tensor:
    """Return for each example the one of `candidates` ``(N, B, T, C)`` with the highest of `scores` ``(N, B)``."""
    ranked = scores
    for guide in guides:
        if isinstance(guide, PrefixGuide):  # candidates that a prefix has made equal tie, apart from rounding
            top = scores.amax(0)
            ranked = torch.minimum(ranked, top - TIE_TOLERANCE * (1 + top.abs()) * guide.weights.amax(1))
    is_best = ranked.argmax(0) == torch.arange(len(scores), device=scores.device)[:, None]
    # Through a product, so that a non-finite score makes the action non-finite, which is then refused.
    return ((is_best + 0 * scores)[..., None, None] * candidates).sum(0)
