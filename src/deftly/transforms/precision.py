"""Opting out of mixed precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def disable_autocast(tensor: Tensor) -> AbstractContextManager:
    """Return a context that suspends mixed precision on the device of `tensor`."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)
