"""Random sampling for training. The first axis of `shape` is this process's part of the batch.

Samples are on the generator's device. On the CPU, they do not depend on how many processes share a batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


class DistributedGenerator(torch.Generator):
    """The generator of the process that holds the rows ``[rank::world_size]`` of each global batch."""

    rank: int = 0
    world_size: int = 1


class GlobalGenerator(torch.Generator):
    """Stands for the default generator of `device`, which torch.compile and CUDA graphs advance themselves.

    Passed directly to a torch function, it is an ordinary CPU generator.
    """

    device = torch.device("cpu")


def _sample_rank_rows(function: Callable[..., Tensor], generator: torch.Generator, shape: tuple[int, ...]) -> Tensor:
    """Sample for the global batch, and return this process's rows."""
    if isinstance(generator, GlobalGenerator):
        return function(shape, device=generator.device)
    arguments: dict[str, Any] = {"generator": generator, "device": generator.device}
    if not isinstance(generator, DistributedGenerator) or generator.world_size == 1:
        return function(shape, **arguments)
    return function((shape[0] * generator.world_size, *shape[1:]), **arguments)[generator.rank :: generator.world_size]


def sample_uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """Sample uniformly from [0, 1)."""
    return _sample_rank_rows(torch.rand, generator, shape)


def sample_normal(generator: torch.Generator, *shape: int) -> Tensor:
    """Sample from the standard normal distribution."""
    return _sample_rank_rows(torch.randn, generator, shape)


def sample_integers(generator: torch.Generator, high: int, *shape: int) -> Tensor:
    """Sample integers uniformly from [0, `high`)."""
    return _sample_rank_rows(partial(torch.randint, high), generator, shape)
