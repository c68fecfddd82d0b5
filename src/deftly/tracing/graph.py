"""Traces a module, including its sampling loop, into one ONNX graph."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnx.inliner
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from deftly_runtime.graph import Graph

_DOMAIN = "deftly"
_REPEATED_OPERATOR = "Repeated"

Inputs = Mapping[str, tuple[Tensor, int | None]]
"""For each name, an example and its batch axis. Examples need a batch of two, or the graph is specialized to one."""


@contextmanager
def suppress_logs(*logger_names: str) -> Iterator[None]:
    """ONNX's tools warn about their own internals and optional packages, neither of which a user can act on."""
    levels = {logger: logger.level for logger in map(logging.getLogger, logger_names)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _call_placeholder(operator: str, inputs: Sequence[Tensor], shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Emit a node that `_inline_graph` later replaces."""
    return torch.onnx.ops.symbolic(f"{_DOMAIN}::{operator}", inputs, dtype=dtype, shape=shape, version=1)


class EmbeddedGraph(nn.Module):
    """Runs a serialized ONNX model in onnxruntime. When a module that calls it is traced, the model is inlined."""

    def __init__(self, model: bytes, output_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.graph = Graph(model)
        self.input_names = list(self.graph.inputs)
        self.output_shape = output_shape
        self.operator = ""

    def forward(self, inputs: Mapping[str, Tensor], batch_size: int) -> Tensor:
        """Return the model's last output, ``(batch_size, *output_shape)``."""
        tensors = [inputs[name] for name in self.input_names]
        if torch.compiler.is_exporting():
            return _call_placeholder(self.operator, tensors, (batch_size, *self.output_shape), torch.float32)
        arrays = {name: tensor.detach().cpu().numpy() for name, tensor in zip(self.input_names, tensors, strict=True)}
        return torch.from_numpy(self.graph(arrays)).to(tensors[0].device)


class _FlatArguments(nn.Module):
    """Calls `module` with `arguments`, each tensor of which is replaced by the next of the inputs."""

    def __init__(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.module = module
        leaves, self.structure = pytree.tree_flatten(arguments)
        self.is_tensor = [leaf is not None for leaf in leaves]

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        remaining = iter(inputs)
        leaves = [next(remaining) if is_tensor else None for is_tensor in self.is_tensor]
        return self.module(*pytree.tree_unflatten(leaves, self.structure))


def _list_tensors(arguments: tuple[Any, ...]) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if leaf is not None]


def _export_module(
    module: nn.Module, inputs: Inputs, outputs: Sequence[str], optimize: bool = False
) -> onnx.ModelProto:
    """`optimize` pays only for a graph that is copied many times: onnxruntime does the same sooner, on loading."""
    batch = torch.export.Dim("batch")
    with suppress_logs("torch.onnx"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            (tuple(example for example, _ in inputs.values()),),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(tuple(None if axis is None else {axis: batch} for _, axis in inputs.values()),),
            optimize=optimize,
            verbose=False,
        )
    assert program is not None
    graph = program.model.graph
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]
    for node in graph:
        node.metadata_props.clear()  # stack traces, with the paths of the machine that traced
    return program.model_proto


def trace_module(
    module: nn.Module,
    inputs: Inputs,
    outputs: Sequence[str],
    repeated: nn.Module | None = None,
    rewrite: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None,
) -> onnx.ModelProto:
    """Return the graph of ``module(examples)``, which takes its inputs as one tuple.

    Args:
        repeated: A submodule that is called many times, with tensors of fixed shapes. It is traced once, passed
            through `rewrite`, and copied to each call, which is far faster than tracing every call.
    """
    subgraphs = {}
    for index, embedded in enumerate(part for part in module.modules() if isinstance(part, EmbeddedGraph)):
        embedded.operator = f"Embedded{index}"
        subgraphs[embedded.operator] = onnx.load_from_string(embedded.graph.model)
    if repeated is None:
        model = _export_module(module, inputs, outputs)
    else:
        model, subgraph = _export_with_repeated(module, inputs, outputs, repeated)
        subgraphs[_REPEATED_OPERATOR] = subgraph if rewrite is None else rewrite(subgraph)
    for operator, subgraph in subgraphs.items():
        model = _inline_graph(model, operator, subgraph)
    if subgraphs:
        model.opset_import.remove(next(opset for opset in model.opset_import if opset.domain == _DOMAIN))
    return model


def _export_with_repeated(
    module: nn.Module, inputs: Inputs, outputs: Sequence[str], repeated: nn.Module
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    calls: list[tuple[tuple[Any, ...], Tensor]] = []

    def record_first_call(*arguments: Any) -> Tensor:
        if not calls:
            calls.append((arguments, type(repeated).forward(repeated, *arguments)))
        return calls[0][1]

    def emit_placeholder(*arguments: Any) -> Tensor:
        shape = (arguments[0].shape[0], *result.shape[1:])
        return _call_placeholder(_REPEATED_OPERATOR, _list_tensors(arguments), shape, result.dtype)

    try:
        repeated.forward = record_first_call
        with torch.no_grad():
            module(tuple(example for example, _ in inputs.values()))
        example_arguments, result = calls[0]
        repeated.forward = emit_placeholder
        model = _export_module(module, inputs, outputs)
    finally:
        del repeated.forward
    examples = {
        f"argument{index}": (tensor.clone(), 0 if len(tensor) > 1 else None)
        for index, tensor in enumerate(_list_tensors(example_arguments))
    }
    return model, _export_module(_FlatArguments(repeated, example_arguments), examples, ["result"], optimize=True)


def _inline_graph(model: onnx.ModelProto, operator: str, subgraph: onnx.ModelProto) -> onnx.ModelProto:
    """Replace each `operator` node of `model` by the last output of `subgraph`. All copies share its weights."""
    graph = subgraph.graph
    input_names = [value.name for value in (*graph.input, *graph.initializer)]
    function = onnx.helper.make_function(
        _DOMAIN, operator, input_names, [graph.output[-1].name], graph.node, subgraph.opset_import
    )
    model.functions.append(function)
    for weight in graph.initializer:
        weight.name = f"{operator.lower()}/{weight.name}"
    for node in model.graph.node:
        if (node.domain, node.op_type) == (_DOMAIN, operator):
            node.input.extend(weight.name for weight in graph.initializer)
    result = onnx.inliner.inline_local_functions(model)
    result.graph.initializer.extend(graph.initializer)
    versions = {opset.domain: opset.version for opset in (*subgraph.opset_import, *model.opset_import)}
    del result.opset_import[:]
    result.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
    return result
