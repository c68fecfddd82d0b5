"""Reproducible weight initialization."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seed_initialization(seed: int) -> Iterator[None]:
    """Seed the weights of modules built in this context, and restore the caller's random state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
