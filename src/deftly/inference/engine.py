"""Runs a `PolicyModel` on named arrays, eagerly or as a traced graph. Both execute the same code."""

from collections.abc import Mapping
from typing import Self

import onnx
import torch
from torch import Tensor, nn

from deftly.devices import resolve_device
from deftly.errors import require
from deftly.policies.base import PolicyModel
from deftly.policies.guides import PrefixGuide
from deftly.specs import Array
from deftly.tracing.graph import Inputs, trace_module
from deftly.tracing.quantization import quantize_graph
from deftly.training.compilation import can_compile
from deftly_runtime.policy import NOISE, PREFIX, PREFIX_MASK

OUTPUT_NAMES = ("executed_actions", "predicted_actions")
MAX_UNROLLED_MODULES = 400
"""Up to this many calls of layers, tracing the whole loop is faster than tracing the backbone once and copying it."""


class PolicyEngine(nn.Module):
    """`model` as a function of a tuple of tensors: the observations, the noise, and optionally a prefix."""

    def __init__(self, model: PolicyModel, has_prefix: bool = False) -> None:
        super().__init__()
        model.optimize_for_inference()
        self.model = model
        self.device = "cpu"
        self.input_names = [*model.spec.observations, NOISE, *([PREFIX, PREFIX_MASK] if has_prefix else [])]

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Return the actions to execute, and all ``(B, horizon, A)`` of them."""
        named = dict(zip(self.input_names, inputs, strict=True))
        guides = [PrefixGuide(named[PREFIX], named[PREFIX_MASK])] if PREFIX_MASK in named else []
        actions = self.model.sample_actions(named, named[NOISE], guides)
        return actions[:, : self.model.spec.n_executed], actions

    def move_to(self, device: str, compiled: bool) -> Self:
        """On CUDA, `compiled` records the whole loop as one CUDA graph, which each chunk replays."""
        if device != "cpu":
            self.device = resolve_device(device)
            self.to(device)
        if compiled and can_compile(torch.device(device)):
            self.compile(mode="reduce-overhead", dynamic=False)
        return self

    @torch.no_grad()
    def predict_chunk(self, inputs: Mapping[str, Array]) -> Array:
        """The eager `Engine`."""
        tensors = tuple(torch.from_numpy(inputs[name].copy()).to(self.device) for name in self.input_names)
        return self(tensors)[1].cpu().numpy()

    def trace_graph(self, precision: str = "float32") -> onnx.ModelProto:
        """Return the ONNX graph. The precision int8 applies to the backbone."""
        spec = self.model.spec
        dtypes = {name: torch.uint8 for name, modality in spec.modalities.items() if modality.kind == "image"}
        shapes = {name: (2, spec.n_obs, *shape) for name, shape in spec.observations.items()}
        shapes |= {NOISE: spec.noise_shape(2), PREFIX: spec.chunk_shape(2), PREFIX_MASK: spec.chunk_shape(2)[:2]}
        examples: Inputs = {
            name: (torch.ones(shapes[name], dtype=dtypes.get(name)), len(shapes[name]) - 3 if name == NOISE else 0)
            for name in self.input_names
        }
        backbone = self.model.get_backbone()
        if precision == "int8":
            require(backbone is not None, "The precision of an exported file was fixed when it was exported.")
            return trace_module(self, examples, OUTPUT_NAMES, backbone, quantize_graph)
        module_count = 0 if backbone is None else len(list(backbone.modules()))
        is_long = module_count * self.model.config.get_options().get("sampling_steps", 1) > MAX_UNROLLED_MODULES
        return trace_module(self, examples, OUTPUT_NAMES, backbone if is_long else None)
