"""Small constant tensors that stay on their device, since copying one from the host would block a training step."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=4096)
def _create_constant(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor cannot be saved for a backward pass
        return torch.tensor(values, dtype=dtype, device=device)


def get_constant(values: Sequence, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return ``like.new_tensor(values, dtype=dtype)``, cached. Do not modify it. Nested sequences must be tuples."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:  # a traced graph holds its own constants
        return torch.tensor(values, dtype=dtype or like.dtype, device=like.device)
    return _create_constant(tuple(values), dtype or like.dtype, like.device)


def select_columns(tensor: Tensor, columns: Sequence[int]) -> Tensor:
    """Return ``tensor[..., columns]``, as a view if the non-negative `columns` are consecutive."""
    if columns and list(columns) == list(range(columns[0], columns[0] + len(columns))):
        return tensor[..., columns[0] : columns[0] + len(columns)]
    return tensor.index_select(-1, get_constant(columns, tensor, torch.long))
