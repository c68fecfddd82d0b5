"""Records a training step as a CUDA graph and replays it, which spares a small network Python's overhead."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from deftly.console import log_message

WARMUP_CALLS = 4
"""Before the capture. The first creates constants and optimizer state, the second is checked, and the rest compile."""
_HOST_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostAccessCounter(TorchDispatchMode):
    """Counts by name the operations that a graph of `device` cannot replay.

    These read a tensor's values on the host, build a tensor from Python values, or use another device.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.counts = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = (
            [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)] for tree in ((args, kwargs), result)
        )
        is_host_access = bool(_HOST_TAGS.intersection(func.tags)) or func is torch.ops.aten.lift_fresh.default
        if func.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_, torch.ops.aten.index_put):
            is_host_access = any(index is not None and index.dtype == torch.bool for index in args[1])
        # A scalar on the host is only an argument of a kernel, unless it is random.
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_host_access or any(
            tensor.device.type != self.device.type and tensor.numel() and (tensor.ndim or is_random)
            for tensor in (*inputs, *outputs)
        ):
            self.counts[str(func)] += 1
        return result


class ReplayedFunction[T]:
    """Calls `function` with tensors on the CUDA `device`, by a graph after `WARMUP_CALLS` unless it accesses the host.

    Inputs of other shapes than the captured ones run eagerly. A replay overwrites the outputs of the previous one.
    """

    def __init__(self, function: Callable[[Any], T], device: torch.device) -> None:
        self.function = function
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.call_count = 0
        self.host_accesses = HostAccessCounter(device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, inputs: Any) -> T:
        self.call_count += 1
        if self.call_count <= WARMUP_CALLS:
            return self._warm_up(inputs)
        signature = [
            (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else None for leaf in pytree.tree_leaves(inputs)
        ]
        if self.host_accesses.counts or None in signature or (self.graph is not None and signature != self.signature):
            return self.function(inputs)
        if self.graph is None:
            self.signature: list = signature
            self.inputs = pytree.tree_map(Tensor.clone, inputs)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.outputs = self.function(self.inputs)
        torch._foreach_copy_(pytree.tree_leaves(self.inputs), pytree.tree_leaves(inputs))
        self.graph.replay()
        return self.outputs

    def _warm_up(self, inputs: Any) -> T:
        torch.cuda.synchronize(self.device)
        with (
            torch.cuda.stream(self.stream),  # autograd must not have used the default stream before a capture
            torch.compiler.set_stance("force_eager" if self.call_count <= 2 else "default"),
            self.host_accesses if self.call_count == 2 else nullcontext(),
        ):
            outputs = self.function(inputs)
        torch.cuda.synchronize(self.device)
        if self.call_count == 2 and self.host_accesses.counts:
            log_message(f"Training without a CUDA graph, because of: {', '.join(self.host_accesses.counts)}.")
        return outputs
