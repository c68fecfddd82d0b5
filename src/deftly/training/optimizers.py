"""Muon for the hidden weight matrices, and AdamW for all other parameters."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from deftly.training.config import TrainingConfig

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
MAX_MUON_PARAMETERS = 3_000_000
"""Above this count, orthogonalization takes a CPU longer than the forward and backward passes."""
LOW_LEARNING_RATE_FACTOR = 0.1
"""For the modules that set `uses_low_learning_rate`: large encoders, which only AdamW trains."""
PRETRAINED_LEARNING_RATE = 1.5e-5
"""For the modules that set `is_pretrained`, at the default peak rate. 3e-4 erases ResNet's features in 80 steps."""


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` ``(N, rows, columns)``, rows <= columns, near 1 by Newton-Schulz."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if x.dtype != torch.float32 or x.shape[2] < 2 * x.shape[1]:
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x
    # The same iteration on the small Gram matrix, which squares the condition number and so needs float32.
    gram = x @ x.mT
    product = None
    for step in range(NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        product = factor if product is None else factor @ product
        gram = factor @ gram @ factor if step + 1 < NEWTON_SCHULZ_STEPS else gram
    return x if product is None else product @ x


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum (Jordan et al. 2024), scaled to AdamW's update size (Liu et al. 2025).

    Unlike ``torch.optim.Muon``, it batches matrices of equal shape, accepts convolution kernels, and
    can compute in float32 on processors that only emulate bfloat16.
    """

    def __init__(self, parameters: list[nn.Parameter], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__([{"params": parameters}], {"lr": 0.0})
        self.weight_decay = weight_decay
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        learning_rate = self.param_groups[0]["lr"]
        pairs_by_shape = defaultdict(list)
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            momentum = state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
            matrix = parameter
            update = parameter.grad.lerp(momentum, MOMENTUM)
            if not matrix.is_contiguous():  # a channels-last kernel, which must flatten to a view and not a copy
                matrix = matrix.permute(0, 2, 3, 1)
                update = update.permute(0, 2, 3, 1)
            matrix = matrix.view(len(matrix), -1)
            update = update.flatten(1).to(self.dtype)
            if len(matrix) > matrix.shape[1]:
                matrix = matrix.T
                update = update.T
            pairs_by_shape[matrix.shape].append((matrix, update))
        for (_, column_count), pairs in pairs_by_shape.items():
            updates = orthogonalize_matrices(torch.stack([update for _, update in pairs]))
            matrices = [matrix for matrix, _ in pairs]
            torch._foreach_mul_(matrices, 1 - learning_rate * self.weight_decay)  # which may be a tensor
            torch._foreach_sub_(matrices, updates.float().mul_(0.2 * column_count**0.5 * learning_rate).unbind())


def build_optimizers(
    model: nn.Module, config: TrainingConfig, dtype: torch.dtype
) -> tuple[list[torch.optim.Optimizer], float]:
    """Return the optimizers of `model` and their peak learning rate. The trainer sets the rate of each step."""
    flags = {
        parameter: flag
        for flag in ("uses_low_learning_rate", "is_pretrained")
        for module in model.modules()
        if getattr(module, flag, False)
        for parameter in module.parameters()
    }
    flagged_parameters: dict[str, list[nn.Parameter]] = defaultdict(list)
    hidden_matrices: list[nn.Parameter] = []
    other_parameters: list[nn.Parameter] = []
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        if parameter in flags:
            flagged_parameters[flags[parameter]].append(parameter)
        elif parameter.ndim >= 2 and min(len(parameter), parameter[0].numel()) >= 64:
            hidden_matrices.append(parameter)
        else:  # including narrow matrices: the input and output layers, which Muon does not suit
            other_parameters.append(parameter)
    auxiliary_optimizer = torch.optim.AdamW(other_parameters, weight_decay=0.0, fused=True)
    is_small = sum(parameter.numel() for parameter in hidden_matrices) <= MAX_MUON_PARAMETERS
    uses_muon = config.optimizer == "muon" or (config.optimizer == "auto" and is_small)
    default_rate = 3e-3 if uses_muon else 3e-4
    for flag, parameters in flagged_parameters.items():
        factor = PRETRAINED_LEARNING_RATE / default_rate if flag == "is_pretrained" else LOW_LEARNING_RATE_FACTOR
        auxiliary_optimizer.add_param_group({"params": parameters, "learning_rate_factor": factor})
    main_optimizer = (
        Muon(hidden_matrices, config.weight_decay, dtype)
        if uses_muon
        else torch.optim.AdamW([{"params": hidden_matrices}], weight_decay=config.weight_decay, fused=True)
    )
    return [main_optimizer, auxiliary_optimizer], config.learning_rate or default_rate
