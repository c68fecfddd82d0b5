"""Low-rank adaptation (LoRA, Hu et al. 2022) of a backbone."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

LORA_SCALE = 2.0


class LoRABackbone(nn.Module):
    """`backbone`, with a product of two rank-`rank` matrices added to each weight matrix. It stores only those."""

    def __init__(self, backbone: nn.Module, rank: int) -> None:
        super().__init__()
        self.shared = (backbone,)  # in a tuple, so that it is not registered as a submodule
        matrices = {name: weight for name, weight in backbone.named_parameters() if weight.ndim > 1}
        self.names = list(matrices)
        widths = [weight[0].numel() for weight in matrices.values()]
        self.down = nn.ParameterList(torch.randn(rank, width) / width**0.5 for width in widths)
        self.up = nn.ParameterList(torch.zeros(len(weight), rank) for weight in matrices.values())

    def compute_weights(self) -> dict[str, Tensor]:
        weights = dict(self.shared[0].named_parameters())
        factors = zip(self.names, self.up, self.down, strict=True)
        return {name: weights[name] + LORA_SCALE * (up @ down).view(weights[name].shape) for name, up, down in factors}

    def forward(self, *arguments: Any) -> Tensor:
        return torch.func.functional_call(self.shared[0], self.compute_weights(), arguments)

    def merge_weights(self) -> nn.Module:
        """Return an equivalent ordinary backbone."""
        backbone = copy.deepcopy(self.shared[0])
        backbone.load_state_dict(self.compute_weights(), strict=False)
        return backbone
